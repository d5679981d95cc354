// Blocks of up to 1 MiB, which are too many and too irregular to plan.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "strategy/mapped/heap.h"

namespace warmalloc::internal {

// A freed block waits, whole, on a list for its exact size. In a job that repeats, the next request of that size is a
// pop. The lists are merged back into the heaps only when those would otherwise have to grow too far.
class SmallHeaps {
 public:
  SmallHeaps(Context& context, Arena& owner)
      : smallest_small_(context.tuning.smallest_small),
        tiny_(context, owner, Heap::Family::tiny),
        small_(context, owner, Heap::Family::small) {}

  Block* take_cached(std::size_t size) noexcept {
    Block*& list = lists_[size / kMinAlignment];
    if (list == nullptr) return nullptr;
    live_ += size;
    return std::exchange(list, list->link);
  }

  void put(Block* block) noexcept {
    live_ -= block->size;
    block->state = Block::State::cached;
    block->link = std::exchange(lists_[block->size / kMinAlignment], block);
    has_cached_ = true;
  }

  // For blocks that come and go by way of the heaps. The first may be null.
  Block* note_taken(Block* block) noexcept {
    if (block != nullptr) live_ += block->size;
    return block;
  }
  void note_freed(const Block* block) noexcept { live_ -= block->size; }

  void merge_lists() noexcept {
    if (!std::exchange(has_cached_, false)) return;
    for (Block*& list : lists_) {
      while (list != nullptr) list->heap->put(std::exchange(list, list->link));
    }
  }

  Heap& heap_for(std::size_t size) { return size < smallest_small_ ? tiny_ : small_; }
  Heap& tiny() { return tiny_; }
  Heap& small() { return small_; }
  const Heap& tiny() const { return tiny_; }
  const Heap& small() const { return small_; }
  std::size_t idle_bytes() const { return excess(tiny_.held() + small_.held(), live_); }

  // The largest request under `limit` that it could serve as it is.
  std::size_t largest_free(std::size_t limit, std::size_t alignment) const {
    std::size_t cached = limit / kMinAlignment - 1;
    while (cached > 0 && lists_[cached] == nullptr) --cached;
    const std::size_t in_small = std::min(small_.largest_free(), limit - alignment);
    const std::size_t in_tiny = std::min(tiny_.largest_free(), excess(smallest_small_, alignment));
    return std::max({cached * kMinAlignment, in_small >= smallest_small_ ? in_small : 0, in_tiny});
  }

 private:
  std::size_t live_ = 0;
  bool has_cached_ = false;
  std::array<Block*, kSmallestLarge / kMinAlignment + 1> lists_{};
  std::size_t smallest_small_;
  Heap tiny_;
  Heap small_;
};

}  // namespace warmalloc::internal
