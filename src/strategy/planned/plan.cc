#include "strategy/planned/plan.h"

#include <algorithm>

namespace warmalloc::internal {

Plan::Plan(Context& context, Arena& owner, PagedHeap& heap, std::vector<Entry> entries, std::size_t period,
           std::size_t next)
    : slots_(entries.size() + 1),
      next_(static_cast<std::uint32_t>(next)),
      blocks_(context.blocks),
      owner_(owner),
      heap_(heap),
      entries_(std::move(entries)),
      period_(period) {
  std::vector<std::size_t> cuts;
  for (std::uint32_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    slots_[index].size = entry.size;
    slots_[index].address = entry.address;
    by_size_and_live_.try_emplace(std::pair(entry.size, entry.live_before), index);
    if (entry.address == 0) continue;
    by_address_.push_back(index);
    cuts.insert(cuts.end(), {entry.address, entry.address + entry.size});
  }
  guard_ = SlotGuard(std::move(cuts));
  std::sort(by_address_.begin(), by_address_.end(),
            [&](auto a, auto b) { return slots_[a].address < slots_[b].address; });
  for (const std::uint32_t index : by_address_) {
    const Range range{slots_[index].address, slots_[index].address + slots_[index].size};
    slots_[index].bits = guard_.bits_of(range);
    addresses_.append(range);
  }
}

std::optional<std::uint32_t> Plan::locate(std::size_t size, std::size_t live) {
  if (next_ == length()) {
    next_ = 0;
    // A round that was finished by chance matches says nothing about where live memory stands.
    if (!is_lost()) drift_ = live - entries_[0].live_before;
  }
  const bool size_matches = entries_[next_].size == size;
  if (size_matches && (streak_ > 0 || entries_[next_].live_before == live - drift_)) return next_;

  if (const auto found = by_size_and_live_.find(std::pair(size, live - drift_)); found != by_size_and_live_.end()) {
    return next_ / period_ * period_ + found->second % period_;
  }
  if (size_matches) return next_;
  // A few requests may have been left out. In the middle of some other pass, though, a match would be chance.
  constexpr std::size_t kLookAhead = 4;
  for (std::size_t ahead = 1; ahead <= kLookAhead && streak_ >= kLookAhead; ++ahead) {
    if (const std::size_t index = (next_ + ahead) % length(); entries_[index].size == size) return index;
  }
  return std::nullopt;
}

Block* Plan::take(std::uint32_t index) {
  const Entry& entry = entries_[index];
  if (engaged_) {
    const std::uint32_t expected = std::exchange(next_, index);
    if (Block* block = take_next(entry.size)) return block;
    next_ = expected;
    // What stood in the way when the plan engaged may have been freed since, which only the heap knows.
    disengage();
  }
  return heap_.take_at({entry.address, entry.address + entry.size});
}

void Plan::note(std::optional<std::uint32_t> index, Block* block) {
  if (index) next_ = *index + 1;
  strays_ = streak_ >= kStraysWhenLost ? 0 : strays_ + (index ? 0 : 1);
  if (!index || (entries_[*index].address != 0 && entries_[*index].address != block->address)) {
    streak_ = 0;
    return;
  }
  if (block->address == entries_[*index].address) {
    block->slot = *index;
    slots_[*index].tenant = block;
  }
  // Engaging and disengaging each visit every slot, so the streak that earns them grows with the plan.
  if (++streak_ >= std::max<std::size_t>(64, length() / 16) && !engaged_) engage();
}

void Plan::engage() {
  engaged_ = true;
  const RangeSet lent = heap_.lend(addresses_);
  for (const Range& range : lent.ranges()) guard_.open(range);
  for (const Slot& slot : slots_) {
    if (slot.tenant != nullptr) guard_.try_set(slot.bits);
  }
}

void Plan::disengage() {
  if (!engaged_) return;
  std::vector<Block*> tenants;
  for (const std::uint32_t index : by_address_) {
    if (slots_[index].tenant != nullptr) tenants.push_back(slots_[index].tenant);
  }
  heap_.take_back(tenants);
  guard_.set_all();
  engaged_ = false;
  streak_ = std::min(streak_, kStraysWhenLost);
}

void Plan::dissolve() {
  disengage();
  for (Slot& slot : slots_) {
    if (slot.tenant != nullptr) std::exchange(slot.tenant, nullptr)->slot = Block::kNoSlot;
  }
}

PlanInfo Plan::describe() const {
  PlanInfo info;
  info.stream = owner_.clock()->handle;
  info.address = addresses_.ranges().front().begin;
  info.size = addresses_.ranges().back().end - info.address;
  info.requests = length();
  for (std::size_t index = 0; index < length(); ++index) {
    const Entry& entry = entries_[index];
    if (entry.address != 0) info.slots.push_back({entry.address - info.address, entry.size, index, entry.lifetime});
  }
  return info;
}

}  // namespace warmalloc::internal
