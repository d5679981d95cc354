// How much of a device PyTorch may hold: the smaller of warmalloc's limit and PyTorch's memory fraction.
//
// A MemPool with an allocator of its own takes memory that warmalloc never sees. Such "outside" memory is charged
// here, by lowering the allocator's limit for as long as it is held.
#pragma once

#include <warmalloc/process.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <mutex>

#include "versions.h"

namespace warmalloc::pytorch {

class Quota {
 public:
  explicit Quota(c10::DeviceIndex device) : device_(device) {}

  // Applies the fraction that PYTORCH_ALLOC_CONF gives, once the allocator has been made.
  void start() {
    if (fraction_ < 1) set_fraction(fraction_);
  }

  void set_fraction(double fraction) {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction, ". Please set within [0, 1].");
    const std::lock_guard lock(mutex_);
    Allocator& cache = allocator(device_);
    cache.set_limit(fraction == 1 ? 0 : share(fraction, cache.memory_info().device_total));
    fraction_ = fraction;
    whole_ = lowered_ = cache.stats().limit;
    if (outside_ > 0) lower_limit();
  }

  double fraction() {
    const MemoryInfo info = memory_info();
    if (info.total >= share(fraction_, info.device_total)) return fraction_;
    return static_cast<double>(info.total) / static_cast<double>(info.device_total);
  }

  // It makes no allocator: a program may ask about every device, and use one.
  MemoryInfo memory_info() {
    const std::lock_guard lock(mutex_);
    MemoryInfo info = warmalloc::memory_info(device_);
    if (outside_ > 0 && whole() != 0) info.total = whole();
    info.total = std::min(info.total, share(fraction_, info.device_total));
    info.used += outside_;
    info.free = std::min(info.free, info.total - std::min(info.total, info.used));
    return info;
  }

  // Makes room for `bytes` of outside memory, out of the cache if need be. False if there is none.
  [[nodiscard]] bool charge(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const std::size_t limit = whole();
    if (limit != 0 && outside_ + bytes > limit) return false;
    outside_ += bytes;
    lower_limit();
    if (limit == 0) return true;
    if (reserved(device_) > limit - outside_) allocator(device_).empty_cache(limit - outside_);
    if (reserved(device_) <= limit - outside_) return true;
    outside_ -= bytes;
    lower_limit();
    return false;
  }

  void refund(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    outside_ -= bytes;
    lower_limit();
  }

  std::size_t outside() const { return outside_; }

  // In bytes, outside memory included; 0 if there is none.
  std::size_t limit() {
    const std::lock_guard lock(mutex_);
    return whole();
  }

 private:
  // At least 1, since a limit of 0 would lift it.
  static std::size_t share(double fraction, std::size_t total) {
    return std::max<std::size_t>(static_cast<std::size_t>(fraction * static_cast<double>(total)), 1);
  }

  // The limit before it was lowered. The program may have set another since.
  std::size_t whole() {
    if (const std::size_t now = stats(device_).limit; now != lowered_) whole_ = lowered_ = now;
    return whole_;
  }

  void lower_limit() {
    if (whole() == 0) return;
    allocator(device_).set_limit(std::max<std::size_t>(whole_ - std::min<std::size_t>(whole_, outside_), 1));
    lowered_ = stats(device_).limit;
  }

  const c10::DeviceIndex device_;
  std::atomic<double> fraction_ = caching::CUDAAllocatorConfig::per_process_memory_fraction();
  std::atomic<std::size_t> outside_ = 0;
  std::mutex mutex_;
  std::size_t whole_ = 0;
  std::size_t lowered_ = 0;
};

}  // namespace warmalloc::pytorch
