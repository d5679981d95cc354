// The host-side record of a run of device addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "placement/range_set.h"
#include "support/counters.h"
#include "support/table_allocator.h"
#include "support/units.h"
#include "warmalloc/stats.h"

namespace warmalloc::internal {

class Arena;
class Heap;
class Track;
struct Uses;

struct Block {
  enum class State : std::uint8_t {
    allocated,
    pending,  // Freed, but another stream may still use it, so its arena has not got it back yet.
    cached,   // Freed, and kept whole for the next request of its size.
    free,     // In a heap this is a *gap*, which need not have memory behind it.
    leased,   // Leased to a plan, which keeps its own record of what is live there.
    padding,  // Left out below a block that has an extent of its own, and freed with either neighbour.
    claimed,  // Taken out of reach for driver calls that run without the lock.
    lost,     // A rollback failed here, so it is out of reach until its extents have been released.
  };
  static constexpr std::uint32_t kNoSlot = UINT32_MAX;

  Address end() const { return address + size; }
  Range range() const { return {address, end()}; }

  Address address = 0;
  std::size_t size = 0;
  std::size_t requested = 0;
  Block* link = nullptr;  // In a chain of the live table, or a list of cached blocks, lost blocks or spare records.
  Arena* arena = nullptr;
  Heap* heap = nullptr;    // Null unless the block lies in mapped memory.
  Track* track = nullptr;  // The track that has recorded its request, if any. `serial` is the number there.
  Serial serial{};
  Tick freed_at{};
  std::uint32_t slot = kNoSlot;
  State state = State::free;
  bool plain = false;        // Freeing the block takes no fence, so the fast path can do it.
  bool handed_over = false;  // Another stream stands in for its own. See Allocator::hand_over.

  // Neighbours in the same chunk or address range.
  Block* below = nullptr;
  Block* above = nullptr;
  // For FreeIndex.
  Block* smaller = nullptr;
  Block* larger = nullptr;

  Uses* uses = nullptr;  // Null unless another stream or process uses the block. See PendingBlocks.
};

inline bool is_free(const Block* block) { return block != nullptr && block->state == Block::State::free; }

inline BlockInfo describe(const Block& block) {
  if (block.state == Block::State::allocated)
    return {block.address, block.size, block.requested, BlockState::allocated};
  if (block.state == Block::State::pending) return {block.address, block.size, block.requested, BlockState::pending};
  return {block.address, block.size, 0, BlockState::free};
}

// Recycles records, so that splitting and merging leave the host's heap alone.
class BlockPool {
 public:
  // After this, `count` calls of make or split cannot throw.
  void reserve(std::size_t count) {
    while (spare_count_ < count) [[unlikely]] {
        add_slab();
      }
  }

  Block* make(Arena* arena, Heap* heap, Address address, std::size_t size, Block::State state) {
    reserve(1);
    Block* block = spare_;
    spare_ = block->link;
    --spare_count_;
    block->address = address;
    block->size = size;
    block->arena = arena;
    block->heap = heap;
    block->freed_at = {};
    block->slot = Block::kNoSlot;
    block->state = state;
    block->below = block->above = nullptr;
    return block;
  }

  void recycle(Block* block) noexcept {
    block->state = Block::State::lost;  // So that a stale pointer to the record shows no free block.
    block->link = spare_;
    spare_ = block;
    ++spare_count_;
  }

  // Cuts `block` at `address` and returns the upper part. So a chunk's lowest block always keeps its record.
  Block* split(Block* block, Address address) {
    Block* upper = make(block->arena, block->heap, address, block->end() - address, block->state);
    upper->freed_at = block->freed_at;
    block->size -= upper->size;
    insert_above(block, upper);
    return upper;
  }

  // Extends `block` over its upper neighbour.
  void absorb_above(Block* block) noexcept {
    Block* upper = block->above;
    block->size += upper->size;
    if (upper->freed_at > block->freed_at) block->freed_at = upper->freed_at;
    unlink(upper);
    recycle(upper);
  }

  static void insert_above(Block* block, Block* upper) noexcept {
    upper->below = block;
    upper->above = block->above;
    if (block->above != nullptr) block->above->below = upper;
    block->above = upper;
  }

  // `block` must not be the lowest.
  static void unlink(Block* block) noexcept {
    block->below->above = block->above;
    if (block->above != nullptr) block->above->below = block->below;
  }

 private:
  [[gnu::noinline]] void add_slab() {
    constexpr std::size_t kSmallSlabs = 32;
    const std::size_t count = slabs_.size() < kSmallSlabs ? 1024 : 3 * kHugePage / sizeof(Block);
    for (Block& block : slabs_.emplace_back(count)) recycle(&block);
  }

  Block* spare_ = nullptr;
  std::size_t spare_count_ = 0;
  std::vector<Table<Block>> slabs_;
};

}  // namespace warmalloc::internal
