// A stream's recent requests, in bounded memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "support/units.h"

namespace warmalloc::internal {

// Time counts requests: each has a serial number, and a block's lifetime is the number made from its own to its free.
class History {
 public:
  struct Request {
    std::size_t size = 0;
    std::size_t live_before = 0;  // Bytes.
    Address address = 0;
    std::uint64_t lifetime = 0;  // 0 until it is freed.
  };

  // Enough for two steps of 100,000 blocks, in 8 MiB.
  static constexpr std::size_t kMaxCapacity = std::size_t{1} << 18U;

  // Returns the request's serial number.
  std::uint64_t note_request(std::size_t size, Address address) noexcept {
    ring_[end_ & mask_] = {size, live_, address, 0};
    live_ += size;
    return end_++;
  }

  void note_free(std::uint64_t serial, std::size_t size) noexcept {
    live_ -= size;
    if (end_ - serial <= mask_ + 1) ring_[serial & mask_].lifetime = end_ - serial;
  }

  // Makes room to remember more, if the next request would push one out.
  void extend() {
    if (size() < ring_.size() || ring_.size() == kMaxCapacity) return;
    std::vector<Request> ring(2 * ring_.size());
    oldest_ = begin();
    for (std::uint64_t serial = oldest_; serial < end_; ++serial) ring[serial % ring.size()] = (*this)[serial];
    ring_.swap(ring);
    mask_ = ring_.size() - 1;
  }

  // The serial numbers remembered are [begin, end).
  std::uint64_t begin() const { return std::max<std::uint64_t>(oldest_, excess(end_, ring_.size())); }
  std::uint64_t end() const { return end_; }
  std::size_t size() const { return end_ - begin(); }
  const Request& operator[](std::uint64_t serial) const { return ring_[serial & mask_]; }
  std::size_t live() const { return live_; }

 private:
  std::vector<Request> ring_ = std::vector<Request>(256);
  std::uint64_t mask_ = ring_.size() - 1;
  std::uint64_t end_ = 0;
  std::size_t live_ = 0;
  std::uint64_t oldest_ = 0;
};

}  // namespace warmalloc::internal
