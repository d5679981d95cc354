#include "strategy/mapped/heap.h"

#include <algorithm>
#include <utility>

namespace warmalloc::internal {

using State = Block::State;

Heap::~Heap() {
  release_empty_ranges();
  for (const AddressRange& range : ranges_) context_.memory.addresses_to_free.push_back(range.range);
}

// Serving

Block* Heap::inner_fit_or(Block* top, std::size_t size) const {
  if (address_space_ > context_.memory.quota.ceiling()) return top;
  Block* found = top;
  gaps().for_each_fit(size, [&](Block* gap) {
    if (gap->above != nullptr) found = gap;
    return found == top;
  });
  return found;
}

// Expandable segments have no memory past the furthest cell that a block has reached. A block that ends there needs no
// tail here either, as long as it lies where they would have put it.
Range Heap::tail_page(const Block* gap, Address end) const {
  const Range page = pages_.pages_within({end, end + tail_ + context_.memory.page_size() - 1});
  if (page.empty() || page.begin >= gap->end()) return {};
  const AddressRange& around = *context_.range_at(page.begin);
  const std::size_t offset = page.begin - around.range.begin;
  const std::size_t cell = pages_.cell_size();
  const bool is_past_reach = gap->above == nullptr && offset % cell == 0 && offset / cell >= around.cells_cached;
  return is_past_reach && !around.has_departed && family_ != Family::small ? Range{} : page;
}

bool Heap::lacks_tail(const Block* gap, Address end) const {
  const Range page = tail_page(gap, end);
  return !page.empty() && !pages_.mapped().overlaps(page);
}

Block* Heap::take_backed(std::size_t size) {
  Block* found = nullptr;
  Range part;
  std::size_t visited = 0;
  gaps().for_each_fit(size, [&](Block* gap) {
    for (const Range memory : usable().overlapping(gap->range())) {
      part = intersection(memory, gap->range());
      if (part.size() < size || lacks_tail(gap, part.begin + size)) continue;
      found = gap;
      return false;
    }
    return ++visited < kMostCandidates;
  });
  return found != nullptr ? carve(found, {part.begin, part.begin + size}) : nullptr;
}

Block* Heap::take_at(Range range, std::size_t most_gaps) {
  Block* gap = usable().contains(range, cells_hint_) ? find_around(gaps(), range, most_gaps) : nullptr;
  // A graph expects its block at this address, with or without a tail.
  return gap != nullptr && (owner_.pool() != PoolId::none || !lacks_tail(gap, range.end)) ? carve(gap, range) : nullptr;
}

// Between heaps

Block* Heap::adopt(Block* block, Tick freed_at) noexcept {
  const Heap& home = home_of(block);
  if (block->heap != &home) block->heap->borrowed_ -= block->size;
  if (this != &home) borrowed_ += block->size;
  block->heap = this;
  block->arena = &owner_;
  return put(block, freed_at);
}

void Heap::return_borrowed() {
  if (borrowed_ == 0) return;
  for (Block* gap : idle_gaps()) {
    if (gap->freed_at <= timeline_.done && &home_of(gap) != this) home_of(gap).adopt(carve(gap, gap->range()), Tick{});
  }
}

void Heap::gather_split_extents() {
  for (Block* gap : idle_gaps()) {
    for (const bool upward : {true, false}) {
      // An earlier merge may have taken this gap in.
      if (!is_free(gap) || gap->heap != this || gap->freed_at <= timeline_.done) break;
      Block* other = upward ? gap->above : gap->below;
      if (!is_free(other) || other->arena->pool() != PoolId::none || !trades_with(*other->heap) ||
          other->freed_at > other->heap->timeline().done) {
        continue;
      }
      const Address edge = upward ? gap->end() - 1 : gap->address;
      for (const Range place : pages_.places_in({edge, edge + 1})) {
        const Range part = intersection(place, other->range());
        if (!part.empty()) gap = adopt(other->heap->carve(other, part), gap->freed_at);
      }
    }
  }
}

// Claims

Block* Heap::claim(Block* gap, Range range) {
  Block* claimed = carve(gap, range);
  claimed->state = State::claimed;
  is_loading_ = true;
  return claimed;
}

Block* Heap::restore(Block* block, Address address) noexcept {
  enum class Beneath { nothing, extents, lost_extents };
  Block* found = nullptr;
  while (block != nullptr) {
    // The longest stretch from the start that has one kind of memory beneath it.
    Beneath beneath = Beneath::nothing;
    Address end = block->end();
    for (const auto& [place, extent] : pages_.extents_in(block->range())) {
      const Beneath here = extent.state == ExtentState::lost ? Beneath::lost_extents : Beneath::extents;
      if (beneath == Beneath::nothing && place.begin > block->address) {
        end = place.begin;
        break;
      }
      if (beneath != Beneath::nothing && (place.begin != end || here != beneath)) break;
      beneath = here;
      end = place.end;
    }
    Block* rest = end < block->end() ? context_.blocks.split(block, end) : nullptr;
    const bool has_address = block->address <= address && address < block->end();
    if (beneath == Beneath::lost_extents) {
      block->state = State::lost;
      block->link = std::exchange(lost_, block);
    } else if (beneath == Beneath::nothing) {
      home_of(block).adopt(block, Tick{});
    } else if (Block* gap = put(block, block->freed_at); has_address) {
      found = gap;
    }
    block = rest;
  }
  return found;
}

// Leasing to a plan

RangeSet Heap::lease(const RangeSet& wanted, const Lessee& lessee) {
  BlockPool& blocks = context_.blocks;
  lessee_ = &lessee;
  RangeSet leased;
  auto next_wanted = wanted.ranges().begin();
  for (const auto& [end, range] : context_.ranges_by_end) {
    if (!wanted.overlaps(range.range)) continue;
    for (Block* block = range.anchor->above; block != nullptr; block = block->above) {
      while (next_wanted != wanted.ranges().end() && next_wanted->end <= block->address) ++next_wanted;
      if (next_wanted == wanted.ranges().end()) return leased;
      const Range part = intersection(block->range(), *next_wanted);
      if (part.empty() || block->heap != this || (!is_free(block) && block->slot == Block::kNoSlot)) continue;

      if (is_free(block)) {
        block = carve(block, part);
        block->state = State::leased;
      } else {
        BlockPool::insert_above(block, blocks.make(&owner_, this, block->address, block->size, State::leased));
        BlockPool::unlink(block);
        block = block->above;
      }
      if (block->below->state == State::leased && block->below->heap == this) {
        block = block->below;
        blocks.absorb_above(block);
      } else {
        leases_.push_back(block);
      }
      leased.append(part);
    }
  }
  return leased;
}

void Heap::end_lease() {
  BlockPool& blocks = context_.blocks;
  const std::vector<Block*> tenants = lessee_->tenants();
  blocks.reserve(tenants.size());
  auto tenant = tenants.begin();
  for (Block* rest : leases_) {
    // What is leased shrinks from below as the tenants, and the gaps between them, take their places.
    const Address end = rest->end();
    for (; tenant != tenants.end() && (*tenant)->address < end; ++tenant) {
      if ((*tenant)->address > rest->address) {
        Block* gap = blocks.make(&owner_, this, rest->address, (*tenant)->address - rest->address, State::leased);
        BlockPool::insert_above(rest->below, gap);
        put(gap);
      }
      BlockPool::insert_above(rest->below, *tenant);
      rest->address = (*tenant)->end();
    }
    rest->size = end - rest->address;
    if (rest->size > 0) {
      put(rest);
    } else {
      BlockPool::unlink(rest);
      blocks.recycle(rest);
    }
  }
  leases_.clear();
  lessee_ = nullptr;
}

// Addresses

void Heap::add_range(Range range) {
  Block* anchor = context_.blocks.make(&owner_, this, range.begin, 0, State::lost);
  BlockPool::insert_above(anchor, context_.blocks.make(&owner_, this, range.begin, range.size(), State::free));
  gaps_.insert(anchor->above);
  const AddressRange added{range, this, anchor};
  const auto is_lower = [&](const AddressRange& other) { return other.range.begin < range.begin; };
  ranges_.insert(std::ranges::partition_point(ranges_, is_lower), added);
  context_.ranges_by_end.emplace(range.end, added);
  address_space_ += range.size();
}

void Heap::release_empty_ranges() {
  std::erase_if(ranges_, [&](const AddressRange& range) {
    if (!is_empty(range)) return false;
    context_.memory.addresses_to_free.push_back(range.range);
    context_.ranges_by_end.erase(range.range.end);
    address_space_ -= range.range.size();
    gaps_.erase(range.anchor->above);
    context_.blocks.recycle(range.anchor->above);
    context_.blocks.recycle(range.anchor);
    return true;
  });
}

bool Heap::is_empty(const AddressRange& range) const {
  const Block* first = range.anchor->above;
  return is_free(first) && first->heap == this && first->above == nullptr && !pages_.mapped().overlaps(range.range);
}

bool Heap::holds_memory() const {
  return borrowed_ > 0 || !std::ranges::all_of(ranges_, [&](const AddressRange& range) { return is_empty(range); });
}

// Idle memory

std::vector<Block*> Heap::idle_gaps() {
  return gaps_.select(this, [&](const Block* gap) {
    const auto is_others = [&](const Block* next) { return is_free(next) && next->heap != this; };
    return pages_.has_extent_within(gap->range()) || is_others(gap->below) || is_others(gap->above) ||
           (borrowed_ > 0 && &home_of(gap) != this);
  });
}

std::vector<Block*> Heap::largest_gaps(std::size_t most) const {
  std::vector<Block*> largest;
  gaps().for_each_largest([&](Block* gap) {
    if (gap->size < context_.memory.page_size()) return false;
    largest.push_back(gap);
    return largest.size() < most;
  });
  return largest;
}

Tick Heap::idle_until() {
  Tick tick{};
  for (const Block* gap : idle_gaps()) tick = std::max(tick, gap->freed_at);
  return tick;
}

}  // namespace warmalloc::internal
