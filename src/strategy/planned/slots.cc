#include "strategy/planned/slots.h"

#include <algorithm>

#include "support/invariant.h"

namespace warmalloc::internal {

Slots::Slots(Plan plan, std::size_t next, BlockPool& blocks, Heap* heap)
    : slots_(plan.length() + 1),
      blocks_(blocks),
      heap_(heap),
      arena_(heap != nullptr ? &heap->owner() : nullptr),
      plan_(std::move(plan)),
      follower_(plan_, next) {
  std::vector<std::size_t> cuts;
  for (const std::uint32_t index : plan_.by_address()) {
    cuts.insert(cuts.end(), {plan_[index].slot().begin, plan_[index].slot().end});
  }
  guard_ = SlotGuard(std::move(cuts));
  for (const std::uint32_t index : plan_.by_address()) {
    slots_[index] = {plan_[index].size, plan_[index].address, guard_.bits_of(plan_[index].slot())};
  }
}

Block* Slots::take(std::uint32_t index, Heap& heap) {
  if (engaged_) {
    const std::uint32_t expected = follower_.next();
    follower_.move_to(index);
    if (Block* block = take_next(plan_[index].size)) return block;
    follower_.move_to(expected);
    // What stood in the way when the plan engaged may have been freed since, which only the heap knows.
    disengage();
  }
  return heap.take_at(plan_[index].slot(), kMostVisits);
}

void Slots::note(std::optional<std::uint32_t> index, Block* block) {
  const bool is_in_slot =
      index && plan_[*index].address == block->address && block->heap->family() == Heap::Family::large;
  follower_.note(index, is_in_slot || (index && plan_[*index].address == 0));
  // An engaged plan has marked the blocks that it has handed out, and any other lies outside its lease.
  if (is_in_slot && !engaged_) {
    block->slot = *index;
    slots_[*index].tenant = block;
  }
  // Engaging and disengaging each visit every slot, so the streak that earns them grows with the plan.
  if (follower_.streak() >= std::max(kLeastCoverage, plan_.length() / kEngagingPart) && !engaged_ && heap_ != nullptr)
    engage();
}

void Slots::evict(Block* block) {
  disengage();
  slots_[std::exchange(block->slot, Block::kNoSlot)].tenant = nullptr;
}

void Slots::engage() {
  engaged_ = true;
  const RangeSet lent = heap_->lend(plan_.addresses(), *this);
  for (const Range& range : lent.ranges()) guard_.open(range);
  for (const Slot& slot : slots_) {
    if (slot.tenant != nullptr) guard_.try_set(slot.bits);
  }
}

std::vector<Block*> Slots::tenants() const {
  std::vector<Block*> tenants;
  for (const std::uint32_t index : plan_.by_address()) {
    if (slots_[index].tenant != nullptr) tenants.push_back(slots_[index].tenant);
  }
  return tenants;
}

void Slots::disengage() {
  if (!engaged_) return;
  heap_->take_back();
  guard_.set_all();
  engaged_ = false;
  follower_.cap_streak(kStraysWhenLost);
}

void Slots::dissolve() {
  disengage();
  for (Block* tenant : tenants()) evict(tenant);
}

void Slots::check() const {
  Address last_end = 0;
  for (const Block* tenant : tenants()) {
    expect(tenant->slot != Block::kNoSlot && slots_[tenant->slot].tenant == tenant, "a tenant knows its slot");
    expect(tenant->address == slots_[tenant->slot].address, "a tenant lies in its slot");
    expect(tenant->address >= std::exchange(last_end, tenant->end()), "tenants do not overlap");
  }
}

}  // namespace warmalloc::internal
