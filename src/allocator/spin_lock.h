// The allocator's lock.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace warmalloc::internal {

// Unlocking is a plain store, where a mutex needs a second atomic exchange to learn whether anyone sleeps. In return
// waiters poll. They soon sleep between polls, because growth and planning hold the lock for milliseconds.
class SpinLock {
 public:
  void lock() noexcept {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      lock_slow();
    }
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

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

// Lets go of a held lock for one scope.
class Unlocked {
 public:
  explicit Unlocked(SpinLock& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  SpinLock& lock_;
};

}  // namespace warmalloc::internal
