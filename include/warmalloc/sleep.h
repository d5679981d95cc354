// Giving device memory back for a while, at no loss of addresses or contents. See docs/serving.md.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "warmalloc/export.h"

namespace warmalloc {

class Allocator;

// The tag of the blocks that were made under no other.
inline constexpr const char* kDefaultTag = "default";

// Memory that was told to sleep, and is still on the device.
struct Unreleased {
  enum class Cause {
    shared,      // Another process has it open.
    chunk_pool,  // It is in a pool of plain chunks.
    strategy,    // The strategy, or the device, has no mapped memory.
    driver,      // A driver call failed. Another sleep tries again.
  };

  int device = 0;
  Cause cause = Cause::shared;
  std::size_t size = 0;
  std::string reason;  // The cause in words.
};

WARMALLOC_API const char* to_string(Unreleased::Cause cause) noexcept;

// Sizes are in bytes.
struct SleepReport {
  std::size_t released = 0;  // Device memory that went back to the driver.
  std::size_t saved = 0;     // Contents that went to pinned host memory.
  std::vector<Unreleased> unreleased;
};

// As Allocator's methods of these names, for all the process-wide allocators. A tag also holds for those made later. A
// sleep or a wake that fails on one device changes none.
WARMALLOC_API void begin_tag(const std::string& name, bool keep_contents = true);
WARMALLOC_API void end_tag();
WARMALLOC_API SleepReport sleep();
WARMALLOC_API SleepReport sleep(const std::vector<std::string>& tags);
WARMALLOC_API void wake();
WARMALLOC_API void wake(const std::vector<std::string>& tags);

// Brackets a scope with begin_tag and end_tag. Destroy it on the thread that made it.
class WARMALLOC_API TagScope {
 public:
  // For the process-wide allocators.
  explicit TagScope(const std::string& name, bool keep_contents = true);
  TagScope(Allocator& allocator, const std::string& name, bool keep_contents = true);
  ~TagScope();
  TagScope(const TagScope&) = delete;
  TagScope& operator=(const TagScope&) = delete;

 private:
  Allocator* allocator_ = nullptr;
};

}  // namespace warmalloc
