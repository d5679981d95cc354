#include "strategy/mapped/heap.h"

#include <algorithm>
#include <utility>

namespace warmalloc::internal {
namespace {

using State = Block::State;

bool is_empty(const AddressRange& range) {
  return is_hole(range.anchor->above) && range.anchor->above->above == nullptr;
}

}  // namespace

Heap::~Heap() {
  release_empty_ranges();
  for (const AddressRange& range : ranges_) context_.memory.addresses_to_free.push_back(range.range);
}

// Serving

// The index is by size, so this is a search. Among very many free blocks, a high one will do.
Block* Heap::take_highest(std::size_t size) {
  Block* highest = free_.largest();
  if (highest == nullptr || highest->size < size) return nullptr;
  std::size_t visited = 0;
  free_.for_each_fit(size, [&](Block* block) {
    if (block->address > highest->address) highest = block;
    return ++visited < kMostCandidates;
  });
  return carve(highest, {highest->end() - size, highest->end()});
}

Block* Heap::take_at(Range range, std::size_t most_candidates) {
  Block* block = find_around(free_, range, most_candidates);
  return block != nullptr ? carve(block, range) : nullptr;
}

Block* Heap::take_outside(std::size_t size, const RangeSet& avoid) {
  Block* found = nullptr;
  Range range;
  std::size_t visited = 0;
  free_.for_each_fit(size, [&](Block* block) {
    range.begin = avoid.first_gap(block->address, size);
    range.end = range.begin + size;
    if (range.end <= block->end()) found = block;
    return found == nullptr && ++visited < kMostCandidates;
  });
  return found != nullptr ? carve(found, range) : nullptr;
}

// Between heaps

Block* Heap::adopt(Block* block, Tick freed_at) noexcept {
  block->heap->held_ -= block->size;
  held_ += block->size;
  block->heap = this;
  block->arena = &owner_;
  return put(block, freed_at);
}

void Heap::return_borrowed() {
  std::vector<Block*> borrowed;
  free_.for_each_fit(0, [&](Block* block) {
    if (block->freed_at <= timeline_.done && !is_home_of(block)) borrowed.push_back(block);
    return true;
  });
  for (Block* block : borrowed) context_.range_at(block->address)->home->adopt(carve(block, block->range()), Tick{});
}

// Claims

Block* Heap::claim(Block* first, Range range) {
  BlockPool& blocks = context_.blocks;
  Block* claimed = nullptr;
  for (Block* block = first; claimed == nullptr || claimed->end() < range.end; block = claimed->above) {
    const Range part = intersection(block->range(), range);
    if (is_hole(block)) {
      block = cut_from(block->heap->holes_, blocks, block, part);
      block->freed_at = {};
    } else {
      block = carve(block, part);
      held_ -= block->size;
    }
    if (claimed != nullptr) {
      blocks.absorb_above(claimed);
    } else {
      claimed = block;
      claimed->state = State::claimed;
      claimed->heap = this;
      claimed->arena = &owner_;
    }
  }
  return claimed;
}

Block* Heap::restore(Block* block) noexcept {
  Block* highest_free = nullptr;
  while (block != nullptr) {
    // The longest stretch from the start that is all in one state.
    State state = State::unmapped;
    Address end = block->end();
    context_.memory.pages.for_each_in(block->range(), [&](Range place, const Extent& extent) {
      const State here = extent.state == ExtentState::lost ? State::lost : State::free;
      if (state == State::unmapped && place.begin > block->address) {
        end = place.begin;
        return false;
      }
      if (state != State::unmapped && (place.begin != end || here != state)) return false;
      state = here;
      end = place.end;
      return true;
    });
    Block* rest = end < block->end() ? context_.blocks.split(block, end) : nullptr;
    if (state != State::unmapped) held_ += block->size;
    if (state == State::free) highest_free = put(block, block->freed_at);
    if (state == State::lost) block->state = State::lost;
    if (state == State::unmapped) context_.range_at(block->address)->home->add_hole(block);
    block = rest;
  }
  return highest_free;
}

void Heap::add_hole(Block* block) noexcept {
  block->heap = this;
  block->arena = &owner_;
  merge_into(holes_, context_.blocks, block, State::unmapped);
}

// Lending

RangeSet Heap::lend(const RangeSet& wanted, const Lessee& lessee) {
  BlockPool& blocks = context_.blocks;
  lessee_ = &lessee;
  RangeSet lent;
  auto next_wanted = wanted.ranges().begin();
  for (const auto& [end, range] : context_.ranges_by_end) {
    if (!wanted.overlaps(range.range)) continue;
    for (Block* block = range.anchor->above; block != nullptr; block = block->above) {
      while (next_wanted != wanted.ranges().end() && next_wanted->end <= block->address) ++next_wanted;
      if (next_wanted == wanted.ranges().end()) return lent;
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
      lent.append(part);
    }
  }
  return lent;
}

void Heap::take_back() {
  BlockPool& blocks = context_.blocks;
  const std::vector<Block*> tenants = lessee_->tenants();
  blocks.reserve(tenants.size());
  auto tenant = tenants.begin();
  for (Block* lease : leases_) {
    // The lease shrinks from below as its tenants, and the gaps between them, take their places.
    const Address end = lease->end();
    for (; tenant != tenants.end() && (*tenant)->address < end; ++tenant) {
      if ((*tenant)->address > lease->address) {
        Block* gap = blocks.make(&owner_, this, lease->address, (*tenant)->address - lease->address, State::leased);
        BlockPool::insert_above(lease->below, gap);
        put(gap);
      }
      BlockPool::insert_above(lease->below, *tenant);
      lease->address = (*tenant)->end();
    }
    lease->size = end - lease->address;
    if (lease->size > 0) {
      put(lease);
    } else {
      BlockPool::unlink(lease);
      blocks.recycle(lease);
    }
  }
  leases_.clear();
  lessee_ = nullptr;
}

// Addresses

void Heap::add_range(Range range) {
  Block* anchor = context_.blocks.make(&owner_, this, range.begin, 0, State::lost);
  BlockPool::insert_above(anchor, context_.blocks.make(&owner_, this, range.begin, range.size(), State::unmapped));
  holes_.insert(anchor->above);
  const AddressRange added{range, this, anchor};
  const auto is_lower = [&](const AddressRange& other) { return other.range.begin < range.begin; };
  ranges_.insert(std::ranges::partition_point(ranges_, is_lower), added);
  context_.ranges_by_end.emplace(range.end, added);
}

void Heap::release_empty_ranges() {
  std::erase_if(ranges_, [&](const AddressRange& range) {
    if (!is_empty(range)) return false;
    context_.memory.addresses_to_free.push_back(range.range);
    context_.ranges_by_end.erase(range.range.end);
    holes_.erase(range.anchor->above);
    context_.blocks.recycle(range.anchor->above);
    context_.blocks.recycle(range.anchor);
    return true;
  });
}

bool Heap::holds_memory() const { return held_ > 0 || !std::ranges::all_of(ranges_, is_empty); }

Tick Heap::idle_until() const {
  Tick tick{};
  free_.for_each_fit(0, [&](const Block* block) {
    if (block->freed_at <= tick) return true;
    const auto is_others = [&](const Block* next) { return is_free(next) && next->heap != this; };
    const bool holds_extent =
        block->size >= context_.memory.page_size() && context_.memory.pages.has_movable(block->range());
    if (holds_extent || is_others(block->below) || is_others(block->above)) tick = block->freed_at;
    return true;
  });
  return tick;
}

}  // namespace warmalloc::internal
