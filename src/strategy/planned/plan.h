// The addresses that a step's requests should get, and where in the step the job is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "placement/range_set.h"
#include "placement/slot_guard.h"
#include "strategy/planned/paged_heap.h"

namespace warmalloc::internal {

// A plan is only advice to the heap: a request gets its slot if those addresses are free, and is placed like any other
// if not. Once that has worked for a while the plan *engages*. It borrows its addresses from the heap and guards them
// with a bitmap, which makes a request a table look-up. At the first surprise it hands them back.
class Plan {
 public:
  struct Entry {
    std::size_t size = 0;
    Address address = 0;  // 0 for a request that is expected, but has no slot.
    std::size_t lifetime = 0;
    std::size_t live_before = 0;
  };

  // `entries` is a whole number of periods, and starts where live memory is lowest. `next` is the one now expected.
  Plan(Context& context, Arena& owner, PagedHeap& heap, std::vector<Entry> entries, std::size_t period,
       std::size_t next);

  // The fast path. Returns null unless the plan is engaged, the request is the next in it, and the slot is free.
  Block* take_next(std::size_t size) {
    Slot& slot = slots_[next_];
    if (slot.size != size) return nullptr;
    blocks_.reserve(1);
    if (!guard_.try_set(slot.bits)) return nullptr;
    slot.tenant = blocks_.make(&owner_, slot.address, size, Block::State::allocated);
    slot.tenant->slot = next_++;
    return slot.tenant;
  }

  // For a block that has a slot.
  void put(Block* block) noexcept {
    Slot& slot = slots_[std::exchange(block->slot, Block::kNoSlot)];
    slot.tenant = nullptr;
    if (!engaged_) return heap_.put(block);
    guard_.clear(slot.bits);
    blocks_.recycle(block);
  }

  // Which entry a request is, given the live bytes before it. Asking twice gives the same answer.
  std::optional<std::uint32_t> locate(std::size_t size, std::size_t live);
  // Whether the request is one of the plan's, wherever the job was thought to be.
  bool recognises(std::size_t size, std::size_t live) const {
    return by_size_and_live_.contains(std::pair(size, live - drift_));
  }
  // Whether the job has gone off to do something else.
  bool is_lost() const { return strays_ >= kStraysWhenLost; }
  // The entry's slot, if that is mapped and free.
  Block* take(std::uint32_t index);
  // Books a request that missed take_next: the entry that it was, if any, and the block that it got.
  void note(std::optional<std::uint32_t> index, Block* block);
  // The heap had to change, so it is too early to engage.
  void note_growth() { streak_ = 0; }

  bool engaged() const { return engaged_; }
  void disengage();
  // Makes its live blocks ordinary blocks of the heap. Call it before dropping the plan.
  void dissolve();

  const Entry& entry(std::uint32_t index) const { return entries_[index]; }
  std::size_t period() const { return period_; }
  std::size_t length() const { return entries_.size(); }
  const RangeSet& addresses() const { return addresses_; }
  PlanInfo describe() const;

 private:
  struct Slot {
    std::size_t size = 0;
    Address address = 0;
    SlotGuard::Bits bits;
    Block* tenant = nullptr;
  };

  static constexpr std::size_t kStraysWhenLost = 16;

  void engage();

  std::vector<Slot> slots_;  // One for each entry, and an empty one that stops the fast path at the end of a round.
  std::uint32_t next_ = 0;
  bool engaged_ = false;
  SlotGuard guard_;  // All set unless engaged.
  BlockPool& blocks_;
  Arena& owner_;
  PagedHeap& heap_;

  std::vector<Entry> entries_;
  std::size_t period_;
  RangeSet addresses_;
  std::vector<std::uint32_t> by_address_;
  // Layers repeat their sizes, but not the live bytes before them, so the two together tell where the job is.
  absl::flat_hash_map<std::pair<std::size_t, std::size_t>, std::uint32_t> by_size_and_live_;
  std::size_t drift_ = 0;   // Live bytes now, less those when the plan was made; wraps around if negative.
  std::size_t streak_ = 0;  // Requests in a row that went as planned.
  std::size_t strays_ = 0;  // Requests that were not in the plan, since the last good streak.
};

}  // namespace warmalloc::internal
