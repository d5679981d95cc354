// What happens between the driver's refusal and an out-of-memory error.
#include <algorithm>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "allocator/core.h"
#include "allocator/out_of_memory_message.h"

namespace warmalloc::internal {

using std::chrono::milliseconds;

namespace {

void pause(SpinLock& lock) {
  const Unlocked unlocked(lock);
  std::this_thread::sleep_for(milliseconds(1));
}

}  // namespace

// Takes the cheapest step that might help and returns, so that the request is tried again. Throws if there is none.
void Core::recover(Attempt& attempt, OutOfMemory::Cause cause) {
  constexpr int kRoundsBeforeDraining = 8;
  constexpr int kMaxContestedRounds = 24;
  if (rounded(attempt.bytes) <= ledger_.ceiling()) {
    const int rounds = count_round(attempt);
    if (rounds <= kMaxContestedRounds) {
      if (release_finished(0, Occasion::shortage) || wait_for_any(rounds >= kRoundsBeforeDraining)) return;
      // Memory that another thread is releasing is about to be available.
      if (chores_running_ > 0) return pause(lock_);
    }
    if (wait_for_frees(attempt)) return;
  }
  // Recovery may have left spare pages, which the error should not count as reserved.
  restore_reserve();
  const OutOfMemory error = out_of_memory(attempt.bytes, cause);
  if (ask_callback(attempt, error)) {
    attempt.contested_rounds = 0;
    return;
  }
  ++out_of_memory_errors_;
  throw OutOfMemory(error);
}

// Waits until some pending block or idle memory comes free, or with `drain`, all of it on every stream that moves.
// Returns false if there is none to wait for.
bool Core::wait_for_any(bool drain) {
  if (arenas_.capture_open()) return false;
  std::vector<Ticket> tickets = idle_tickets(Occasion::shortage);
  for (Ticket& ticket : drain ? shared_.newest_tickets() : shared_.oldest_tickets())
    tickets.push_back(std::move(ticket));
  // Each stream gets short turns first, so that one which is stuck does not hide another which would do.
  for (const milliseconds timeout : {milliseconds(100), milliseconds(2000), milliseconds(30000), Device::kForever}) {
    bool reached = false;
    for (const Ticket& ticket : tickets) {
      if (drain || !reached) reached = wait(ticket, timeout) || reached;
    }
    if (reached) return true;
  }
  return false;
}

bool Core::wait_for_frees(Attempt& attempt) {
  if (context_.options.retry_time_ms <= 0) return false;

  const auto now = std::chrono::steady_clock::now;
  const std::uint64_t frees_before = frees();
  if (!attempt.waiting_since) attempt.waiting_since = now();
  while (std::chrono::duration_cast<milliseconds>(now() - *attempt.waiting_since).count() <
         context_.options.retry_time_ms) {
    pause(lock_);
    if (frees() != frees_before) return true;
  }
  return false;
}

bool Core::ask_callback(Attempt& attempt, const OutOfMemory& error) {
  const auto callback = callback_;
  const std::thread::id self = std::this_thread::get_id();
  // A callback that itself runs out of memory gets the error, not another call.
  const bool nested = std::count(threads_in_callback_.begin(), threads_in_callback_.end(), self) > 0;
  if (callback == nullptr || attempt.callback_spent || nested) return false;

  const std::size_t allocated = context_.allocated.current();
  threads_in_callback_.push_back(self);
  const absl::Cleanup leave = [&] { std::erase(threads_in_callback_, self); };
  bool retry = false;
  {
    const Unlocked unlocked(lock_);
    retry = (*callback)(error);
  }
  attempt.callback_spent = context_.allocated.current() >= allocated;
  return retry;
}

void Core::set_out_of_memory_callback(Allocator::OutOfMemoryCallback callback) {
  std::shared_ptr<const Allocator::OutOfMemoryCallback> other;
  if (callback) other = std::make_shared<const Allocator::OutOfMemoryCallback>(std::move(callback));
  // The old one is destroyed after the lock is let go: it may own blocks.
  const std::lock_guard guard(lock_);
  callback_.swap(other);
}

OutOfMemory Core::out_of_memory(std::size_t bytes, OutOfMemory::Cause cause) {
  OutOfMemory::Details details{.device = ledger_.info().ordinal,
                               .cause = cause,
                               .request = bytes,
                               .allocated = context_.allocated.current(),
                               .reserved = ledger_.reserved().current(),
                               .pending = shared_.pending_bytes(),
                               .limit = ledger_.limit(),
                               .device_total = ledger_.info().total_memory};
  for (const ArenaSet::Entry& entry : arenas_.entries()) {
    details.largest_free_block = std::max(details.largest_free_block, entry.arena->largest_free());
  }
  if (ledger_.device_gone() || !ledger_.observe(device_->available_memory(details.device_free)).ok())
    details.device_free = 0;
  return {details, out_of_memory_message(details, context_.options, policy_->strategy(), arenas_.capture_open())};
}

}  // namespace warmalloc::internal
