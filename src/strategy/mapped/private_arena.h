// What the arenas of graph pools and of tags have in common.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "strategy/arena.h"
#include "strategy/mapped/remap.h"

namespace warmalloc::internal {

// Mapped memory that no other arena shares. Small blocks keep apart, since the few that stay would cut the rest up.
class PrivateArena : public Arena {
 public:
  using Arena::Arena;

  void put(Block* block) noexcept override { block->heap->put(block); }

  Tick idle_until(Occasion /*occasion*/) override { return std::max(small_.idle_until(), large_.idle_until()); }

  void release_addresses() override {
    for (Heap* heap : {&large_, &small_}) heap->release_empty_ranges();
  }

  bool holds_memory() const override { return small_.holds_memory() || large_.holds_memory(); }

  std::size_t largest_free() const override {
    const std::size_t large = large_.largest_free();
    return large > kSmallestLarge ? large : std::min(small_.largest_free(), kSmallestLarge);
  }

  void list(std::vector<ChunkInfo>& chunks) const override {
    for (const Heap* heap : {&large_, &small_}) heap->list(chunks);
  }

  void check() const override {
    for (const Heap* heap : {&large_, &small_}) heap->check();
  }

 protected:
  Heap& small() { return small_; }
  Heap& large() { return large_; }
  Heap& heap_for(std::size_t size) { return size <= kSmallestLarge ? small_ : large_; }
  std::size_t held() const { return small_.held() + large_.held(); }

  // Returns how much it has given to `remap`, which is about `bytes` if so much is idle.
  std::size_t evict(Remap& remap, std::size_t bytes, bool unfinished_too) {
    std::size_t evicted = 0;
    for (Heap* heap : {&large_, &small_}) {
      evicted += remap.evict(*heap, excess(bytes, evicted), {.unfinished_too = unfinished_too});
    }
    return evicted;
  }

 private:
  Heap small_{context(), *this, Heap::Family::pool};
  Heap large_{context(), *this, Heap::Family::pool};
};

}  // namespace warmalloc::internal
