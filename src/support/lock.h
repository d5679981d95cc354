// The allocator's lock.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "absl/base/thread_annotations.h"

namespace warmalloc::internal {

// Unlocking is a plain store, where a mutex needs a second atomic exchange to learn whether anyone sleeps. In return
// waiters poll, and soon sleep between polls, so that none burns a core.
//
// A function that may let go of the lock takes it as a parameter. Nothing that it has not claimed survives such a call.
class ABSL_LOCKABLE Lock {
 public:
  void lock() noexcept ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      lock_slow();
    }
  }

  void unlock() noexcept ABSL_UNLOCK_FUNCTION() { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void lock_slow() noexcept {
    constexpr int kYields = 16;
    for (int round = 0; held_.load(std::memory_order_relaxed) || held_.exchange(true, std::memory_order_acquire);) {
      if (round < kYields) {
        ++round;
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
  }

  std::atomic<bool> held_ = false;
};

class ABSL_SCOPED_LOCKABLE Locked {
 public:
  explicit Locked(Lock& lock) ABSL_EXCLUSIVE_LOCK_FUNCTION(lock) : lock_(lock) { lock_.lock(); }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() ABSL_UNLOCK_FUNCTION() { lock_.unlock(); }

 private:
  Lock& lock_;
};

// Lets go of a held lock while `body` runs.
template <class Body>
auto unlocked(Lock& lock, const Body& body) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  struct Relock {
    ~Relock() ABSL_NO_THREAD_SAFETY_ANALYSIS { lock.lock(); }
    Lock& lock;
  };
  lock.unlock();
  const Relock relock{lock};
  return body();
}

// Gives other threads a turn.
inline void pause(Lock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock) {
  unlocked(lock, [] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
}

}  // namespace warmalloc::internal
