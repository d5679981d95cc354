#include "device/simulator/resources.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_format.h"

namespace warmalloc::internal::simulator {

bool one_contains(const Ranges& ranges, Range range) {
  const auto after = ranges.upper_bound(range.begin);
  if (after == ranges.begin()) return false;
  const auto& [begin, bytes] = *std::prev(after);
  return Range{begin, bytes}.contains(range);
}

DeviceStatus Violations::refuse(const char* what, Address subject) {
  add(what, subject);
  return {DeviceStatus::Code::failed, what};
}

void Violations::add(const char* what, Address subject) {
  if (list_.size() == kMaxListed) return;
  list_.push_back(absl::StrFormat("%s: %s", call_, what));
  if (subject != 0) absl::StrAppendFormat(&list_.back(), " (%#x)", subject);
}

void Capacity::take(std::size_t bytes) {
  used_ += bytes;
  peak_ = std::max(peak_, used_);
}

bool Capacity::set_neighbour(std::size_t bytes) {
  if (bytes > total_ - used_) return false;
  neighbour_ = bytes;
  return true;
}

std::optional<Address> AddressSpace::take(std::size_t bytes, std::size_t alignment) {
  if (bytes > range_.bytes - used_) return std::nullopt;
  std::optional<Address> address = find_gap(cursor_, bytes, alignment);
  if (!address) address = find_gap(range_.begin, bytes, alignment);
  if (!address) return std::nullopt;
  taken_.emplace_hint(taken_.end(), *address, bytes);
  used_ += bytes;
  cursor_ = *address + bytes;
  return address;
}

void AddressSpace::give_back(Address address) { used_ -= taken_.extract(address).mapped(); }

// `from` must not lie strictly inside a taken range.
std::optional<Address> AddressSpace::find_gap(Address from, std::size_t bytes, std::size_t alignment) const {
  Address candidate = round_up(from, alignment);
  for (auto next = taken_.lower_bound(from); next != taken_.end() && next->first < candidate + bytes; ++next) {
    candidate = round_up(next->first + next->second, alignment);
  }
  if (!range_.contains({candidate, bytes})) return std::nullopt;
  return candidate;
}

}  // namespace warmalloc::internal::simulator
