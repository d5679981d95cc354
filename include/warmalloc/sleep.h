/// @file
/// Giving device memory back for a while, at no loss of addresses or contents. See docs/serving.md.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "warmalloc/export.h"

namespace warmalloc {

class Allocator;

/// The tag of the blocks that were made under no other.
inline constexpr const char* kDefaultTag = "default";
/// In a list of tags, stands for all of them.
inline constexpr const char* kAllTags = "*";

/// What becomes of the pinned host memory that has held a tag's contents, once the tag has woken.
enum class HostMemory {
  release,  ///< The wake frees it.
  keep,     ///< It stays for the same tag's next sleep, since pinning takes about 0.3 s a GiB.
};

/// Memory that was told to sleep, and is still on the device.
struct Unreleased {
  /// Why it stays.
  enum class Cause {
    shared,      ///< Another process has it open.
    chunk_pool,  ///< It is in plain chunks, of a pool or of BlockRequest::in_chunk.
    strategy,    ///< The strategy, or the device, has no mapped memory.
    driver,      ///< A driver call failed. Another sleep tries again.
  };

  int device = 0;               ///< Where it is.
  Cause cause = Cause::shared;  ///< Why it stays.
  std::size_t size = 0;         ///< In bytes.
  std::string reason;           ///< The cause in words.
};

/// The cause's name, as it is spelt here.
WARMALLOC_API const char* to_string(Unreleased::Cause cause) noexcept;

/// What a sleep has done. Sizes are in bytes.
struct SleepReport {
  std::size_t released = 0;            ///< Device memory that went back to the driver.
  std::size_t saved = 0;               ///< Contents that went to pinned host memory.
  std::vector<Unreleased> unreleased;  ///< What could not go, by device and cause.
};

/// Allocator::begin_tag for all the process-wide allocators, those that are made later too.
WARMALLOC_API void begin_tag(const std::string& name, bool keep_contents = true);
/// Allocator::end_tag for all the process-wide allocators.
WARMALLOC_API void end_tag();
/// Allocator::sleep for all the process-wide allocators. If it fails on one device, it changes none.
WARMALLOC_API SleepReport sleep(const std::vector<std::string>& tags = {kAllTags},
                                HostMemory host_memory = HostMemory::release);
/// Allocator::wake for all the process-wide allocators. If it fails on one device, it changes none.
WARMALLOC_API void wake(const std::vector<std::string>& tags = {kAllTags});

/// Brackets a scope with begin_tag and end_tag. Destroy it on the thread that made it.
class WARMALLOC_API TagScope {
 public:
  /// For the process-wide allocators.
  explicit TagScope(const std::string& name, bool keep_contents = true);
  /// For one allocator.
  TagScope(Allocator& allocator, const std::string& name, bool keep_contents = true);
  ~TagScope();
  TagScope(const TagScope&) = delete;
  TagScope& operator=(const TagScope&) = delete;

 private:
  Allocator* allocator_ = nullptr;
};

}  // namespace warmalloc
