#include "strategy/planned/track.h"

#include <utility>

#include "support/invariant.h"

namespace warmalloc::internal {

std::optional<std::uint32_t> Track::locate(std::size_t size) {
  if (slots_ == nullptr) return std::nullopt;
  if (const auto index = slots_->follower().locate(size, history_.live())) return index;
  if (standby_ == nullptr || !planner_.may_switch() || !standby_->follower().recognises(size, history_.live())) {
    return std::nullopt;
  }
  install(std::move(standby_), Previous::standby);
  return slots_->follower().locate(size, history_.live());
}

void Track::book(Block* block) {
  block->state = Block::State::allocated;
  block->track = this;
  if (slots_ != nullptr) {
    const std::optional<std::uint32_t> index = block->slot != Block::kNoSlot ? block->slot : locate(block->size);
    slots_->note(index, block);
    if (block->slot == Block::kNoSlot && (!index || slots_->plan()[*index].address != 0)) planner_.note_miss();
  }
  if (block->slot == Block::kNoSlot) {
    ++unplanned_;
    history_.extend();
  }
  // A block in a small heap cannot keep its address as a slot.
  const bool can_stay = block->heap->family() == Heap::Family::large;
  block->serial = history_.note_request(block->size, can_stay ? block->address : 0);
}

// Only where streams wait for each other is its memory as good as free now.
void Track::note_pending(Block* block) {
  if (is_joint_) {
    history_.note_free(block->serial, block->size);
  } else {
    history_.note_late_free(block->size);
  }
  if (block->slot != Block::kNoSlot) slots_->evict(block);
}

void Track::note_growth() {
  planner_.note_growth();
  if (slots_ != nullptr) slots_->follower().cap_streak(0);
}

void Track::note_guest() {
  planner_.note_guest();
  if (!planner_.has_plan())
    no_plan_reason = "streams take turns at the same memory, so the search for a step is put off";
}

void Track::install(std::unique_ptr<Slots> slots, Previous previous) {
  if (slots_ != nullptr) slots_->dissolve();
  standby_ = std::exchange(slots_, std::move(slots));
  if (previous == Previous::dropped) standby_.reset();
  if (slots_ != nullptr) {
    planner_.install(slots_->plan().period(), slots_->plan().length());
  } else {
    planner_.drop();
  }
}

void Track::drop_plans() {
  install(nullptr, Previous::dropped);
  ++generation;
}

void Track::disengage() {
  if (slots_ != nullptr) slots_->disengage();
}

void Track::check() const {
  expect(planner_.has_plan() == (slots_ != nullptr), "the planner knows whether there is a plan");
  if (slots_ != nullptr) slots_->check();
}

}  // namespace warmalloc::internal
