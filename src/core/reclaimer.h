// Gives idle memory back to the driver, and keeps the reserve at its floor.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <vector>

#include "core/arenas.h"
#include "core/work_runner.h"

namespace warmalloc::internal {

// While a capture is open it releases nothing.
class Reclaimer {
 public:
  Reclaimer(Context& context, Arenas& arenas, WorkRunner& runner)
      : context_(context), arenas_(arenas), runner_(runner) {}

  // How far each stream has to get before its idle memory may be released.
  std::vector<Ticket> idle_tickets(Occasion occasion);
  // Takes idle memory from the arenas until `target` is in use. Returns whether there was any.
  bool release_idle(Lock& lock, std::size_t target, Occasion occasion, bool unfinished_too = false,
                    std::chrono::milliseconds timeout = WorkRunner::kPatience) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  // Takes idle host pages from the arenas of `tier`, until the host holds no more than `keep_bytes`.
  void release_host(Lock& lock, Tier tier, std::size_t keep_bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  // Runs Policy::end_quarantine, even during a capture. Returns whether any block was held back.
  bool end_quarantine(Lock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  // Returns whether any range of addresses was empty.
  bool release_addresses(Lock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  // Waits for whatever streams it has to.
  void trim(Lock& lock, std::size_t keep_bytes, Occasion occasion = Occasion::trim) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  void trim_pool(Lock& lock, PoolId pool) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  // Waits until the pool's freed blocks are no longer in use on other streams.
  void wait_for_pending(Lock& lock, PoolId pool) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  // Leaves the memory that Context::keeps_idle_memory protects, unless `is_short` is set or that memory is more than
  // the device has free.
  void trim_released_pools(Lock& lock, bool is_short) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  // Closes arenas and forgets streams, if no other thread is at work on them.
  void sweep(Lock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);

  // If the floor cannot be met, it stays as it was.
  Refusal set_floor(Lock& lock, std::size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  // The reserve is let go while any tag sleeps. A floor that is set meanwhile holds from resume_floor on.
  void suspend_floor();
  void resume_floor();
  // Brings the spares to what the floor needs. If that fails, the next call tries again.
  void restore_reserve(Lock& lock) noexcept ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);

 private:
  bool can_release() const { return !context_.frozen() && !memory_.driver.gone(); }
  void drain(Lock& lock, Arena& arena, std::size_t target, Eviction which,
             std::chrono::milliseconds timeout = WorkRunner::kPatience) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  void shed(Lock& lock, std::size_t target) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  bool exceeds_free_memory(Lock& lock, std::size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  bool free_addresses(Lock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  Refusal top_up(Lock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  std::size_t spare_unit() const;

  Context& context_;
  Memory& memory_ = context_.memory;
  Arenas& arenas_;
  WorkRunner& runner_;
  std::optional<std::size_t> suspended_floor_;
  bool reserve_is_stale_ = false;
};

}  // namespace warmalloc::internal
