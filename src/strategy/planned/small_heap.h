// Blocks under 1 MiB, which are too many and too irregular to plan.
#pragma once

#include <array>
#include <cstddef>
#include <utility>

#include "strategy/planned/paged_heap.h"

namespace warmalloc::internal {

constexpr std::size_t kSmallestLarge = kMiB;

// A freed block waits, whole, on a list for its exact size. In a job that repeats, the next request of that size is a
// pop. The lists are merged back into the heap only when it would otherwise have to grow too far.
class SmallHeap {
 public:
  SmallHeap(Context& context, Arena& owner) : heap_(context, owner) {}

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

  // For a block from heap(), which may be null.
  Block* adopt(Block* block) noexcept {
    if (block != nullptr) live_ += block->size;
    return block;
  }

  void merge_lists() noexcept {
    if (!std::exchange(has_cached_, false)) return;
    for (Block*& list : lists_) {
      while (list != nullptr) heap_.put(std::exchange(list, list->link));
    }
  }

  PagedHeap& heap() { return heap_; }
  const PagedHeap& heap() const { return heap_; }
  std::size_t live_bytes() const { return live_; }
  std::size_t idle_bytes() const { return heap_.mapped_bytes() - live_; }

 private:
  std::size_t live_ = 0;
  bool has_cached_ = false;
  std::array<Block*, kSmallestLarge / kMinAlignment> lists_{};
  PagedHeap heap_;
};

}  // namespace warmalloc::internal
