// Host memory for tables that are read at random.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>
#include <vector>

#include "support/units.h"

namespace warmalloc::internal {

constexpr std::size_t kHugePage = 2 * kMiB;

// Only advice, for the whole huge pages within the memory.
inline void prefer_huge_pages(void* memory, std::size_t bytes) {
  if (std::align(kHugePage, kHugePage, memory, bytes) != nullptr) {
    madvise(memory, round_down(bytes, kHugePage), MADV_HUGEPAGE);
  }
}

// With a million live blocks, most of a call is spent missing the TLB. Tables that large so ask for huge pages.
template <class Item>
struct TableAllocator {
  using value_type = Item;

  static Item* allocate(std::size_t count) {
    void* memory = ::operator new(bytes(count), alignment(count));
    prefer_huge_pages(memory, bytes(count));
    return static_cast<Item*>(memory);
  }

  static void deallocate(Item* items, std::size_t count) noexcept { ::operator delete(items, alignment(count)); }

  bool operator==(const TableAllocator&) const = default;

 private:
  static std::size_t bytes(std::size_t count) { return count * sizeof(Item); }  // NOLINT(bugprone-sizeof-expression)
  static std::align_val_t alignment(std::size_t count) {
    constexpr std::size_t kCacheLine = 64;
    return std::align_val_t{bytes(count) >= kHugePage ? kHugePage : kCacheLine};
  }
};

template <class Item>
using Table = std::vector<Item, TableAllocator<Item>>;

}  // namespace warmalloc::internal
