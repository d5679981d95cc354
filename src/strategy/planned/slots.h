// A plan in use: which of its slots are taken.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "placement/slot_guard.h"
#include "planning/follower.h"
#include "strategy/mapped/heap.h"

namespace warmalloc::internal {

// A plan is only advice to the heap: a request gets its slot if those addresses are free, and is placed like any other
// if not. Once that has worked for a while the plan *engages*. It leases its addresses from the heap and guards them
// with a bitmap, which makes a request a table look-up. At the first surprise it hands them back.
class Slots final : private Lessee {
 public:
  // It touches neither `blocks` nor `heap`, so it can be built without the lock. Without a heap it never engages.
  Slots(Plan plan, std::size_t next, BlockPool& blocks, Heap* heap);
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;
  ~Slots() = default;

  // The fast path. Returns null unless the plan is engaged, the request is the next in it, and the slot is free.
  Block* take_next(std::size_t size) {
    const std::uint32_t index = follower_.next();
    Slot& slot = slots_[index];
    if (slot.size != size) return nullptr;
    blocks_.reserve(1);
    if (!guard_.try_set(slot.bits)) return nullptr;
    follower_.move_to(index + 1);
    slot.tenant = blocks_.make(arena_, heap_, slot.address, size, Block::State::allocated);
    slot.tenant->slot = index;
    return slot.tenant;
  }

  // For a block that has a slot.
  void put(Block* block) noexcept {
    Slot& slot = slots_[std::exchange(block->slot, Block::kNoSlot)];
    slot.tenant = nullptr;
    if (!engaged_) {
      block->heap->put(block);
      return;
    }
    guard_.clear(slot.bits);
    blocks_.recycle(block);
  }

  // The entry's slot, if that is a free block of `heap`.
  Block* take(std::uint32_t index, Heap& heap);
  // Books a request that missed take_next: the entry that it was, if any, and the block that it got.
  void note(std::optional<std::uint32_t> index, Block* block);
  // Makes a block that has a slot an ordinary block of its heap.
  void evict(Block* block);

  void disengage();
  // Evicts every block. Call it before dropping the plan.
  void dissolve();

  const Plan& plan() const { return plan_; }
  Follower& follower() { return follower_; }
  void check() const;

 private:
  struct Slot {
    std::size_t size = 0;
    Address address = 0;
    SlotGuard::Bits bits;
    Block* tenant = nullptr;
  };

  void engage();
  std::vector<Block*> tenants() const override;

  std::vector<Slot> slots_;  // One for each entry, and an empty one that stops the fast path at the end of a round.
  SlotGuard guard_;          // All set unless engaged.
  BlockPool& blocks_;
  Heap* heap_;
  Arena* arena_;
  bool engaged_ = false;
  const Plan plan_;
  Follower follower_;
};

}  // namespace warmalloc::internal
