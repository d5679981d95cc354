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
    if (is_starving_.load(std::memory_order_relaxed) || held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      lock_slow();
    }
  }

  void unlock() noexcept ABSL_UNLOCK_FUNCTION() { held_.store(false, std::memory_order_release); }

 private:
  bool try_lock() noexcept {
    return !held_.load(std::memory_order_relaxed) && !held_.exchange(true, std::memory_order_acquire);
  }

  // It spins briefly, since yielding could lose the core for a whole time slice. A busy thread holds the lock nearly
  // all the time, so polls would seldom find it free: one who has polled in vain for a while makes newcomers wait.
  [[gnu::noinline]] void lock_slow() noexcept {
    constexpr std::chrono::microseconds kSpin{5};
    constexpr std::chrono::microseconds kNap{50};
    constexpr int kNapsWhenStarving = 3;
    if (is_starving_.load(std::memory_order_relaxed)) std::this_thread::sleep_for(2 * kNap);
    const auto spin_until = std::chrono::steady_clock::now() + kSpin;
    for (int naps = 0; !try_lock();) {
      if (naps == 0 && std::chrono::steady_clock::now() < spin_until) continue;
      if (++naps >= kNapsWhenStarving) is_starving_.store(true, std::memory_order_relaxed);
      std::this_thread::sleep_for(kNap);
    }
    is_starving_.store(false, std::memory_order_relaxed);
  }

  std::atomic<bool> held_ = false;
  std::atomic<bool> is_starving_ = false;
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
