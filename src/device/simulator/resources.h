// What the parts of the simulator share: bytes, addresses and the list of violations.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "warmalloc/device.h"

namespace warmalloc::internal::simulator {

using Address = Device::Address;

inline constexpr std::size_t kAlignment = 256;
inline constexpr DeviceStatus kOutOfMemory{DeviceStatus::Code::out_of_memory, "out of memory"};
inline constexpr DeviceStatus kOutOfAddresses{DeviceStatus::Code::out_of_memory, "out of address space"};

constexpr std::size_t round_up(std::size_t bytes, std::size_t step) { return (bytes + step - 1) / step * step; }

struct Range {
  Address begin = 0;
  std::size_t bytes = 0;

  Address end() const { return begin + bytes; }
  bool overlaps(Range other) const {
    return bytes != 0 && other.bytes != 0 && begin < other.end() && other.begin < end();
  }
  bool contains(Range other) const {
    return other.begin >= begin && other.bytes <= bytes && other.begin - begin <= bytes - other.bytes;
  }
};

// Disjoint ranges: the size of each, by its first address.
using Ranges = std::map<Address, std::size_t>;

bool one_contains(const Ranges& ranges, Range range);

class Violations {
 public:
  // Names the call that later violations are blamed on.
  void enter(const char* call) { call_ = call; }
  // Returns the failure to answer with, where a driver would refuse the call too. `what` must be a literal.
  DeviceStatus refuse(const char* what, Address subject = 0);
  void add(const char* what, Address subject = 0);

  const std::vector<std::string>& list() const { return list_; }

 private:
  static constexpr std::size_t kMaxListed = 100;

  const char* call_ = "";
  std::vector<std::string> list_;
};

class Capacity {
 public:
  explicit Capacity(std::size_t total) : total_(total) {}

  // No more than is available.
  void take(std::size_t bytes);
  void give_back(std::size_t bytes) { used_ -= bytes; }
  bool set_neighbour(std::size_t bytes);

  std::size_t available() const { return total_ - neighbour_ - used_; }
  std::size_t used() const { return used_; }
  std::size_t peak() const { return peak_; }

 private:
  std::size_t total_;
  std::size_t neighbour_ = 0;
  std::size_t used_ = 0;
  std::size_t peak_ = 0;
};

// Next fit, so that a stale address stays invalid for as long as possible.
class AddressSpace {
 public:
  explicit AddressSpace(Range range) : range_(range), cursor_(range.begin) {}

  std::optional<Address> take(std::size_t bytes, std::size_t alignment);
  void give_back(Address address);

  std::size_t size() const { return range_.bytes; }
  std::size_t used() const { return used_; }

 private:
  std::optional<Address> find_gap(Address from, std::size_t bytes, std::size_t alignment) const;

  Range range_;
  Address cursor_;
  Ranges taken_;
  std::size_t used_ = 0;
};

}  // namespace warmalloc::internal::simulator
