#include "strategy/planned/paged_heap.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace warmalloc::internal {
namespace {

using State = Block::State;

Range range_of(const Block* block) { return {block->address, block->end()}; }
bool is_hole(const Block* block) { return block != nullptr && block->state == State::unmapped; }
bool is_vacant(const Block* block) { return is_free(block) || is_hole(block); }

}  // namespace

// Serving

Block* PagedHeap::take_highest(std::size_t size) {
  // The index is by size, so this is a search. Among very many free blocks, a high one will do.
  constexpr int kMostToVisit = 128;
  Block* highest = free_.largest();
  if (highest == nullptr || highest->size < size) return nullptr;
  int visited = 0;
  free_.for_each_fit(size, [&](Block* block) {
    if (block->address > highest->address) highest = block;
    return ++visited < kMostToVisit;
  });
  return carve(highest, {highest->end() - size, highest->end()});
}

Block* PagedHeap::take_at(Range range) {
  if (holes_.lowest_in(range) != nullptr) return nullptr;
  for (Block* block = free_.best_fit(range.size()); block != nullptr; block = free_.after(block)) {
    if (block->address <= range.begin && range.end <= block->end()) return carve(block, range);
  }
  return nullptr;
}

Block* PagedHeap::take_outside(std::size_t size, const RangeSet& avoid) {
  for (Block* block = free_.best_fit(size); block != nullptr; block = free_.after(block)) {
    const Address address = avoid.first_gap(block->address, size);
    if (address + size <= block->end()) return carve(block, {address, address + size});
  }
  return nullptr;
}

// Finding room

// `range` overlaps or touches `hole`.
std::optional<Window> PagedHeap::window_around(const Block* hole, Range range) const {
  const Block* block = hole;
  while (is_vacant(block) && block->address > range.begin) block = block->below;
  Window window{range};
  for (; is_vacant(block); block = block->above) {
    if (is_hole(block)) window.missing += intersection(range_of(block), pages_around(range)).size() / page_size();
    if (block->end() >= range.end) return window;
  }
  return std::nullopt;
}

std::optional<Window> PagedHeap::window_at(Range range) const {
  const Block* hole = holes_.lowest_in(range);
  return hole != nullptr ? window_around(hole, range) : std::nullopt;
}

// A window that lacks the fewest pages can be slid until it starts or ends with a free block next to a hole.
std::optional<Window> PagedHeap::best_window(std::size_t size, const RangeSet& avoid) const {
  std::optional<Window> best;
  const auto consider = [&](const Block* hole, Range range) {
    if (intersection(range_of(hole), range).empty() || avoid.overlaps(range)) return;
    const std::optional<Window> window = window_around(hole, range);
    if (window && (!best || window->missing < best->missing)) best = window;
  };
  for (const Block* hole = holes_.best_fit(0); hole != nullptr; hole = holes_.after(hole)) {
    const Address begin = avoid.first_gap(is_free(hole->below) ? hole->below->address : hole->address, size);
    consider(hole, {begin, begin + size});
    if (is_free(hole->above) && hole->above->end() > size)
      consider(hole, {hole->above->end() - size, hole->above->end()});
  }
  return best;
}

std::optional<Address> PagedHeap::vacant_addresses(std::size_t size) const {
  size = round_up(size, page_size());
  const Block* hole = holes_.best_fit(size);
  return hole != nullptr ? std::optional(hole->end() - size) : std::nullopt;
}

bool PagedHeap::add_range(std::size_t needed, std::size_t wanted) {
  Ledger& ledger = context_.ledger;
  context_.blocks.reserve(2);
  reservations_.reserve(reservations_.size() + 1);
  for (const std::size_t bytes : {std::max(needed, wanted), needed}) {
    const std::size_t size = round_up(bytes, page_size());
    Address address = 0;
    const DeviceStatus status = ledger.count(ledger.device().reserve_addresses(size, address));
    if (status.code == DeviceStatus::Code::out_of_memory) continue;
    ledger.require(status, "reserve addresses");

    Block* anchor = context_.blocks.make(&owner_, address, 0, State::lost);
    BlockPool::insert_above(anchor, context_.blocks.make(&owner_, address, size, State::unmapped));
    holes_.insert(anchor->above);
    const auto is_lower = [&](const Reservation& other) { return other.range.begin < address; };
    reservations_.insert(std::partition_point(reservations_.begin(), reservations_.end(), is_lower),
                         {{address, address + size}, anchor});
    return true;
  }
  return false;
}

// Mapping

Block* PagedHeap::fill(const Window& window, Leeway leeway) {
  const Range pages = pages_around(window.range);
  pages_.reserve(pages_.size() + window.missing);
  Block* whole = nullptr;
  while (Block* hole = holes_.lowest_in(pages))
    whole = map(cut(holes_, hole, intersection(range_of(hole), pages)), leeway);
  return whole != nullptr ? carve(whole, window.range) : take_at(window.range);
}

// Returns the free block that the hole has become part of.
Block* PagedHeap::map(Block* hole, Leeway leeway) {
  Ledger& ledger = context_.ledger;
  Device& device = ledger.device();
  DeviceStatus status;
  Range mapped{hole->address, hole->address};
  for (; mapped.end < hole->end(); mapped.end += page_size()) {
    const Page page = ledger.take_page();
    status = ledger.count(device.map_page(mapped.end, page.handle));
    if (!status.ok()) {
      ledger.return_page(page);
      break;
    }
    pages_[mapped.end] = page;
  }
  if (status.ok()) status = ledger.count(device.grant_access(mapped.begin, mapped.size()));
  hole->freed_at = 0;
  if (status.ok()) return merge_into(free_, context_.blocks, hole);
  roll_back(hole, mapped, leeway);
  ledger.require(status, "map pages");
  return nullptr;
}

// Only `mapped` of the hole got its pages, and they are not open yet. While nothing may be unmapped, they are kept.
void PagedHeap::roll_back(Block* hole, Range mapped, Leeway leeway) {
  if (mapped.empty()) return add_hole(hole);
  Ledger& ledger = context_.ledger;
  hole->state = State::lost;
  if (mapped.end < hole->end()) add_hole(context_.blocks.split(hole, mapped.end));
  if (ledger.device_gone()) return;
  if (!leeway.may_release) {
    if (ledger.count(ledger.device().grant_access(mapped.begin, mapped.size())).ok())
      merge_into(free_, context_.blocks, hole);
  } else if (ledger.count(ledger.device().unmap_pages(mapped.begin, mapped.size())).ok()) {
    return_pages(mapped);
    add_hole(hole);
  }
}

void PagedHeap::add_hole(Block* block) noexcept { merge_into(holes_, context_.blocks, block, State::unmapped); }

void PagedHeap::return_pages(Range range) noexcept {
  for (Address address = range.begin; address < range.end; address += page_size()) {
    context_.ledger.return_page(pages_.extract(address).mapped());
  }
}

// Unmapping

class PagedHeap::Unmap final : public Chore {
 public:
  Unmap(PagedHeap& heap, Range range) : heap_(heap), range_(range) {}

  void detach(Block* from) {
    block_ = heap_.carve(from, range_);
    block_->state = State::leaving;
  }

  DeviceStatus run(Device& device) noexcept override { return device.unmap_pages(range_.begin, range_.size()); }

  void settle(bool succeeded) noexcept override {
    heap_.context_.ledger.count_calls(1);
    if (!succeeded) {
      merge_into(heap_.free_, heap_.context_.blocks, block_);
      return;
    }
    heap_.return_pages(range_);
    heap_.add_hole(block_);
  }

 private:
  PagedHeap& heap_;
  Range range_;
  Block* block_ = nullptr;
};

// Smallest free blocks first, as they are the least likely to be of use where they are. Stops once `visit` returns
// false.
template <class Visit>
void PagedHeap::for_each_idle_run(const RangeSet& keep, const Visit& visit) const {
  free_.for_each_fit(page_size(), [&](Block* block) {
    bool more = true;
    keep.for_each_gap(range_of(block), [&](Range gap) {
      if (const Range pages = pages_within(gap); more && !pages.empty()) more = visit(block, pages);
    });
    return more;
  });
}

std::size_t PagedHeap::evict_bytes(std::size_t bytes, Chores& chores) {
  return evict(bytes / page_size() + (bytes % page_size() != 0 ? 1 : 0), {}, Pages::any, chores) * page_size();
}

std::size_t PagedHeap::evict(std::size_t count, const RangeSet& keep, Pages which, Chores& chores) {
  if (count == 0) return 0;
  const auto is_wanted = [&](Address page) { return which == Pages::any || !pages_.at(page).on_host; };
  std::vector<std::pair<Block*, Range>> runs;
  std::size_t evicted = 0;
  for_each_idle_run(keep, [&](Block* block, Range pages) {
    if (block->freed_at > owner_.clock()->done) return true;
    while (!pages.empty() && !is_wanted(pages.end - page_size())) pages.end -= page_size();
    Range run{pages.end, pages.end};
    for (; evicted < count && run.begin > pages.begin && is_wanted(run.begin - page_size()); ++evicted)
      run.begin -= page_size();
    if (!run.empty()) runs.emplace_back(block, run);
    return evicted < count;
  });
  context_.blocks.reserve(2 * runs.size() + 2);
  chores.reserve(chores.size() + runs.size());
  // Highest first, because a block keeps its record for what is left below a cut.
  for (auto run = runs.rbegin(); run != runs.rend(); ++run) {
    auto chore = std::make_unique<Unmap>(*this, run->second);
    chore->detach(run->first);
    chores.push_back(std::move(chore));
  }
  return evicted;
}

Tick PagedHeap::idle_until(const RangeSet& keep) const {
  Tick tick = 0;
  for_each_idle_run(keep, [&](const Block* block, Range /*pages*/) {
    tick = std::max(tick, block->freed_at);
    return true;
  });
  return tick;
}

// Lending

RangeSet PagedHeap::lend(const RangeSet& wanted) {
  BlockPool& blocks = context_.blocks;
  RangeSet lent;
  auto next_wanted = wanted.ranges().begin();
  for (const Reservation& reservation : reservations_) {
    for (Block* block = reservation.anchor->above; block != nullptr; block = block->above) {
      while (next_wanted != wanted.ranges().end() && next_wanted->end <= block->address) ++next_wanted;
      if (next_wanted == wanted.ranges().end()) return lent;
      const Range range = intersection(range_of(block), *next_wanted);
      if (range.empty() || (!is_free(block) && block->slot == Block::kNoSlot)) continue;

      if (is_free(block)) {
        block = carve(block, range);
        block->state = State::leased;
      } else {
        BlockPool::insert_above(block, blocks.make(&owner_, block->address, block->size, State::leased));
        BlockPool::unlink(block);
        block = block->above;
      }
      if (block->below->state == State::leased) {
        block = block->below;
        blocks.absorb_above(block);
      } else {
        leases_.push_back(block);
      }
      lent.append(range);
    }
  }
  return lent;
}

void PagedHeap::take_back(std::span<Block* const> tenants) {
  BlockPool& blocks = context_.blocks;
  blocks.reserve(tenants.size());
  auto tenant = tenants.begin();
  for (Block* lease : leases_) {
    // The lease shrinks from below as its tenants, and the gaps between them, take their places.
    const Address end = lease->end();
    for (; tenant != tenants.end() && (*tenant)->address < end; ++tenant) {
      if ((*tenant)->address > lease->address) {
        Block* gap = blocks.make(&owner_, lease->address, (*tenant)->address - lease->address, State::leased);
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
}

// The whole heap

// Visits the lowest block and the extent of each run of blocks that have pages and can be used.
template <class Visit>
void PagedHeap::for_each_mapped_run(const Visit& visit) const {
  const auto is_usable = [](const Block* block) {
    return block != nullptr && !is_hole(block) && block->state != State::leaving && block->state != State::lost;
  };
  for (const Reservation& reservation : reservations_) {
    for (const Block* block = reservation.anchor; block != nullptr; block = block->above) {
      if (!is_usable(block)) continue;
      const Block* lowest = block;
      while (is_usable(block->above)) block = block->above;
      visit(lowest, Range{lowest->address, block->end()});
    }
  }
}

void PagedHeap::regrant() {
  Ledger& ledger = context_.ledger;
  for_each_mapped_run([&](const Block* /*lowest*/, Range run) {
    ledger.require(ledger.count(ledger.device().grant_access(run.begin, run.size())), "open its pages to the peer");
  });
}

void PagedHeap::list(std::vector<ChunkInfo>& chunks) const {
  for_each_mapped_run([&](const Block* block, Range run) {
    ChunkInfo& chunk = chunks.emplace_back();
    chunk.address = run.begin;
    chunk.size = run.size();
    for (; block != nullptr && block->address < run.end; block = block->above) chunk.blocks.push_back(describe(*block));
  });
}

std::size_t PagedHeap::address_space() const {
  std::size_t bytes = 0;
  for (const Reservation& reservation : reservations_) bytes += reservation.range.size();
  return bytes;
}

PagedHeap::~PagedHeap() {
  Ledger& ledger = context_.ledger;
  Device& device = ledger.device();
  for (const auto& [range, anchor] : reservations_) {
    Range run{range.begin, range.begin};
    bool unmapped = true;
    for (Block* next = anchor; next != nullptr;) {
      Block* block = std::exchange(next, next->above);
      run = is_hole(block) ? Range{block->end(), block->end()} : Range{run.begin, block->end()};
      context_.blocks.recycle(block);
      if (run.empty() || (next != nullptr && !is_hole(next))) continue;
      if (ledger.tear_down([&] { return device.unmap_pages(run.begin, run.size()); })) {
        return_pages(run);
      } else {
        unmapped = false;
      }
    }
    if (unmapped) ledger.free_addresses(range.begin, range.size());
  }
}

}  // namespace warmalloc::internal
