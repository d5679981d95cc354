#include "strategy/planned/slots.h"

#include <algorithm>

#include "support/invariant.h"

namespace warmalloc::internal {

Slots::Slots(Plan plan, std::size_t next, Context& context, Heap* heap)
    : slots_(plan.length() + 1),
      blocks_(context.blocks),
      pages_(context.memory.pages),
      heap_(heap),
      arena_(heap != nullptr ? &heap->owner() : nullptr),
      next_(static_cast<std::uint32_t>(next)),
      plan_(std::move(plan)) {
  std::vector<std::size_t> cuts;
  for (const std::uint32_t index : plan_.by_address()) {
    cuts.insert(cuts.end(), {plan_[index].slot().begin, plan_[index].slot().end});
  }
  guard_ = SlotGuard(std::move(cuts));
  for (const std::uint32_t index : plan_.by_address()) {
    slots_[index] = {plan_[index].size, plan_[index].address, guard_.bits_of(plan_[index].slot())};
  }
}

std::optional<std::uint32_t> Slots::locate(std::size_t size, std::size_t live) const {
  const std::uint32_t next = next_ < plan_.length() ? next_ : 0;
  if (plan_[next].size == size && (streak_ > 0 || plan_[next].live_before == live)) return next;
  const std::optional<std::uint32_t> in_step = plan_.find(size, live);
  return in_step ? std::optional<std::uint32_t>(next / plan_.period() * plan_.period() + *in_step) : std::nullopt;
}

Block* Slots::take(std::uint32_t index, Heap& heap) {
  if (engaged_) {
    const std::uint32_t expected = std::exchange(next_, index);
    if (Block* block = take_next(plan_[index].size)) return block;
    next_ = expected;
    // What stood in the way when the plan engaged may have been freed since, which only the heap knows.
    end_lease();
  }
  return heap.take_at(plan_[index].slot(), kMostVisits);
}

void Slots::note(std::optional<std::uint32_t> index, Block* block) {
  const bool is_in_slot = index && plan_[*index].address == block->address;
  if (index) next_ = *index + 1;
  streak_ = is_in_slot ? streak_ + 1 : 0;
  // An engaged plan has marked the blocks that it has handed out, and any other lies outside its lease.
  if (!is_in_slot || engaged_) return;
  block->slot = *index;
  slots_[*index].tenant = block;
  // Engaging and disengaging each visit every slot, so the streak that earns them grows with the plan.
  if (streak_ >= std::max(kLeastCoverage, plan_.length() / kEngagingPart) && heap_ != nullptr) engage();
}

void Slots::release(Block* block) {
  disengage();
  slots_[std::exchange(block->slot, Block::kNoSlot)].tenant = nullptr;
}

void Slots::engage() {
  engaged_ = true;
  RangeSet wanted;
  for (const Range range : plan_.addresses().ranges()) {
    for (const Range memory : pages_.mapped().overlapping(range)) wanted.append(intersection(memory, range));
  }
  const RangeSet leased = heap_->lease(wanted, *this);
  for (const Range& range : leased.ranges()) guard_.open(range);
  std::size_t hint = 0;
  for (const std::uint32_t index : plan_.by_address()) {
    Slot& slot = slots_[index];
    if (slot.tenant != nullptr) guard_.try_set(slot.bits);
    // A slot on a part of an oversize extent stays off the fast path, since that extent has to be replaced first.
    const Range range = plan_[index].slot();
    const bool would_pin = !pages_.in_cells().contains(range, hint) && !pages_.oversize_split_by(range).empty();
    slot.size = would_pin ? 0 : range.size();
  }
}

std::vector<Block*> Slots::tenants() const {
  std::vector<Block*> tenants;
  for (const std::uint32_t index : plan_.by_address()) {
    if (slots_[index].tenant != nullptr) tenants.push_back(slots_[index].tenant);
  }
  return tenants;
}

void Slots::end_lease() {
  heap_->end_lease();
  guard_.set_all();
  engaged_ = false;
  put_off_engaging();
}

void Slots::release_all() {
  disengage();
  for (Block* tenant : tenants()) release(tenant);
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
