// Puts an allocator's tags to sleep, and wakes them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/core.h"
#include "features/sleep/work.h"

namespace warmalloc::internal {

// Sleeping blocks stay in their heaps, so freeing them is as ever. Only the page table knows that nothing is behind
// them, and requests under their tag are refused.
//
// A change has two phases, so that several devices can make it together or not at all. `prepare` does all that can
// call the change off: it saves the contents, or maps memory and restores them. It is always followed by `commit` or by
// `cancel`. Memory that `commit` fails to release stays mapped, and is listed in SleepReport::unreleased.
class Sleep {
 public:
  enum class Direction : std::uint8_t { sleep, wake };
  struct Change {
    Direction direction = Direction::sleep;
    std::vector<std::string> tags;
    HostMemory host_memory = HostMemory::release;
  };

  explicit Sleep(Core& core) : core_(core) {}

  // Makes the change on all the allocators, or throws and makes it on none. Callers agree on their order. Each chosen
  // tag must be known to one of them, or be among `other_tags`.
  static SleepReport change(const std::vector<Sleep*>& sleeps, const Change& change,
                            const std::vector<std::string>& other_tags = {});

  // The contents that lie in pinned host memory.
  std::size_t saved_bytes() const { return saved_bytes_; }

 private:
  static void require_known(const std::vector<Sleep*>& sleeps, const std::string& tag, std::vector<std::string> known);
  void prepare(const Change& change);
  void commit(SleepReport& report);
  void cancel() noexcept;

  void choose(const Change& change);
  void save(HostMemory host_memory) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.lock());
  void finish_sleep(SleepReport& report);
  Refusal restore() ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.lock());
  void ask_for_room(Shortage shortage, Attempt& attempt);
  void finish_wake();
  void take_back_unconfirmed() ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.lock());
  void release_idle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(core_.lock());
  void require_no_capture() const;

  Core& core_;
  std::atomic<std::size_t> saved_bytes_ = 0;

  std::mutex change_mutex_;  // Held from before `prepare` until after `commit` or `cancel`. It guards the rest.
  Backups backups_;
  Backups spare_backups_;  // Of tags that have woken, and keep their host memory for the next sleep.
  // Mapped by a wake that has not been committed, so their contents are not to be trusted. They are claimed.
  std::vector<Range> unconfirmed_;
  Direction direction_ = Direction::sleep;
  TagNames chosen_;
  TagNames newly_asleep_;  // The chosen tags that were awake before this sleep.
  Backups new_backups_;
  std::unique_ptr<Unmapping> unmapping_;  // Claimed by `save`, and run by `finish_sleep`.
  std::string failure_;                   // Why the driver has not taken back all that it was offered.
};

}  // namespace warmalloc::internal
