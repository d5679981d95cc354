// Helpers for address ranges, which are kept in maps by their first address.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "hardware.h"

namespace nullgpu {

constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

inline std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }
inline std::size_t page_size() { return sysconf(_SC_PAGESIZE); }
inline void* to_pointer(Address address) { return reinterpret_cast<void*>(address); }

// Returns zero on failure.
inline Address map_aligned(std::size_t size, std::size_t alignment, int protection, Address hint = 0) {
  if (size > SIZE_MAX - alignment) return 0;
  if (hint && hint % alignment == 0) {
    void* placed = mmap(to_pointer(hint), size, protection, kAnonymous, -1, 0);
    if (placed == to_pointer(hint)) return hint;
    if (placed != MAP_FAILED) munmap(placed, size);
  }
  const std::size_t slack = alignment - page_size();
  void* raw = mmap(nullptr, size + slack, protection, kAnonymous, -1, 0);
  if (raw == MAP_FAILED) return 0;
  const Address aligned = round_up(Address(raw), alignment);
  const std::size_t before = aligned - Address(raw);
  if (before) munmap(raw, before);
  if (slack > before) munmap(to_pointer(aligned + size), slack - before);
  // A small copy must not fault in a whole huge page.
  madvise(to_pointer(aligned), size, MADV_NOHUGEPAGE);
  return aligned;
}

template <class Ranges>
auto containing(Ranges& ranges, Address address) {
  auto range = ranges.upper_bound(address);
  if (range == ranges.begin()) return ranges.end();
  --range;
  return address - range->first < range->second.size ? range : ranges.end();
}

template <class Entry>
bool fits(const Entry& range, Address address, std::size_t size) {
  return size <= range.first + range.second.size - address;
}

template <class Ranges>
bool overlaps(const Ranges& ranges, Address address, std::size_t size) {
  const auto next = ranges.lower_bound(address);
  return containing(ranges, address) != ranges.end() || (next != ranges.end() && next->first - address < size);
}

}  // namespace nullgpu
