#include "strategy/mapped/remap.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace warmalloc::internal {

using Code = DeviceStatus::Code;

std::size_t Remap::claim(Heap& heap, const Window& window, const Layout& layout) {
  window_ = window.range;
  const Range gap = window.first->range();
  const Range needed = pages_.pages_around(layout.tail.empty() ? window_ : hull(window_, layout.tail));
  // The first and last extents are filled out to the grid, so that they are whole cells wherever that can be.
  const auto past_line = [&](Address address) { return excess(address, layout.origin) % layout.unit; };
  const std::size_t fill = round_down(layout.fill, context_.memory.page_size());
  const Range reach = intersection({needed.begin - std::min(fill, past_line(needed.begin)),
                                    needed.end + std::min(fill, (layout.unit - past_line(needed.end)) % layout.unit)},
                                   pages_.pages_around(gap));

  RangeSet staying;
  for (const Range memory : pages_.mapped().overlapping(reach)) staying.append(intersection(memory, reach));
  Range whole = window_;
  const auto replace = [&](Range place) {
    if (!layout.replaces_oversize || !gap.contains(place) || !pages_.is_movable(place)) return;
    vacate(place);
    wait_for(heap, window.first->freed_at);
    staying.remove(intersection(place, reach));
    whole = hull(whole, place);
  };
  const auto split = pages_.oversize_split_by(window_);
  if (layout.whole.empty() || (window.missing == 0 && split.empty())) {
    for (const Range place : split) replace(place);
  } else {
    for (const Range place : pages_.places_in(pages_.pages_around(window_))) {
      if (pages_.is_oversize(place) || layout.whole.contains(place)) replace(place);
    }
  }

  std::size_t missing = 0;
  staying.for_each_gap(reach, [&](Range hole) {
    if (!hole.overlaps(needed)) return;
    cut_into_extents(hole, layout);
    whole = hull(whole, hole);
    missing += hole.size();
  });
  // A replaced extent may have been the tail of the block below the gap.
  const Range tail_below = heap.tail_page_in(window.first);
  const bool is_replaced = !tail_below.empty() && whole.contains(tail_below) && !staying.overlaps(tail_below);
  if (is_replaced && std::ranges::none_of(places_, [&](Range place) { return place.overlaps(tail_below); })) {
    places_.push_back(tail_below);
    missing += tail_below.size();
  }
  claimed_ = heap.claim(window.first, whole);
  bytes_replaced_ = bytes_evicted_;
  return missing;
}

void Remap::cut_into_extents(Range hole, const Layout& layout) {
  for (Range rest = hole; !rest.empty(); rest.begin = places_.back().end) {
    Address end = rest.begin + layout.unit - (rest.begin - layout.origin) % layout.unit;
    if (rest.begin < layout.whole.end)
      end = rest.begin < layout.whole.begin ? std::min(end, layout.whole.begin) : layout.whole.end;
    // A part of a cell that held both the block and its tail would be pinned by the next block.
    if (layout.fill < layout.unit && rest.begin < layout.tail.begin) end = std::min(end, layout.tail.begin);
    places_.push_back({rest.begin, std::min(end, rest.end)});
  }
}

// About `bytes` of the gap's extents, highest first. The one under `tail` stays if it is a single page, or asleep.
std::vector<Range> Remap::choose_extents(Range gap, Range tail, std::size_t bytes, const Eviction& which) const {
  std::vector<Range> places;
  pages_.for_each_movable(gap, [&](Range place, const Extent& extent) {
    const Address reach = place.begin - (which.spares_tails && !pages_.is_oversize(place) ? kTail : 0);
    const bool is_kept = which.keep != nullptr && which.keep->overlaps({reach, place.end});
    const bool is_tail = tail.contains(place) || (place.overlaps(tail) && extent.is_asleep());
    if (is_kept || is_tail || extent.kind != which.kind.value_or(extent.kind)) return true;
    places.push_back(place);
    bytes = excess(bytes, place.size());
    return bytes > 0;
  });
  return places;
}

std::size_t Remap::evict(Heap& heap, std::span<Block* const> gaps, const Eviction& which) {
  const std::size_t before = bytes_evicted_;
  for (Block* gap : gaps) {
    if (bytes_evicted_ - before >= which.bytes) break;
    if (!which.unfinished_too && gap->freed_at > heap.timeline().done) continue;
    const Range tail = which.spares_tails ? heap.tail_page_in(gap) : Range{};
    const std::vector<Range> places =
        choose_extents(gap->range(), tail, which.bytes - (bytes_evicted_ - before), which);
    // The tail gets a page in place of its extent, which it would otherwise pin.
    if (!places.empty() && places.back().overlaps(tail)) places_.push_back(tail);
    if (!places.empty()) wait_for(heap, gap->freed_at);
    // The extents come highest first, and a gap keeps its record for what is left below a cut.
    for (auto first = places.begin(); first != places.end();) {
      Range run = *first;
      for (; first != places.end() && first->end >= run.begin; ++first) {
        run.begin = first->begin;
        vacate(*first);
      }
      evicted_.push_back(heap.claim(gap, run));
    }
  }
  return bytes_evicted_ - before;
}

void Remap::evict_lost(Heap& heap) {
  while (Block* block = heap.claim_lost()) {
    evicted_.push_back(block);
    for (const Range place : pages_.places_in(block->range())) vacate(place);
  }
}

void Remap::vacate(Range place) {
  transaction_.vacate(place);
  ++extents_evicted_;
  has_evicted_oversize_ = has_evicted_oversize_ || pages_.is_oversize(place);
  bytes_evicted_ += place.size();
}

void Remap::wait_for(const Heap& heap, Tick tick) {
  if (tick <= heap.timeline().done) return;
  if (tickets.empty() || tickets.back().timeline.get() != &heap.timeline())
    tickets.push_back({heap.owner().timeline()});
  tickets.back().tick = std::max(tickets.back().tick, tick);
}

void Remap::back(Tier tier, Deliver deliver) {
  deliver_ = std::move(deliver);
  transaction_.back(places_, tier);
  if (transaction_.is_refused()) tickets.clear();
}

void Remap::release(bool synchronizes) {
  synchronizes_ = synchronizes;
  if (context_.memory.reserve.floor() == 0) transaction_.release_vacated();
  transaction_.back_pages(places_);
}

void Remap::run() noexcept {
  if (synchronizes_) synchronized_ = context_.memory.driver.synchronize();
  if (synchronized_.ok()) transaction_.run();
}

Answer Remap::settle() {
  transaction_.settle();
  for (Block* block : evicted_) block->heap->restore(block);
  Heap* heap = claimed_ != nullptr ? claimed_->heap : nullptr;
  Block* backed = claimed_ != nullptr ? heap->restore(claimed_, window_.begin) : nullptr;
  if (synchronized_.code != Code::capturing) context_.memory.driver.require(synchronized_, "wait for its streams");
  if (!transaction_.succeeded() || backed == nullptr) return {.refusal = transaction_.outcome()};
  return {.block = deliver_(heap->carve(backed, window_))};
}

namespace {

class AddRange final : public Work {
 public:
  AddRange(Context& context, Heap& heap, std::size_t needed, std::size_t wanted)
      : driver_(context.memory.driver),
        heap_(heap),
        needed_(round_up(needed, context.memory.page_size())),
        wanted_(round_up(std::max(needed, wanted), context.memory.page_size())) {}

  void run() noexcept override {
    for (const std::size_t size : {wanted_, needed_}) {
      Address address = 0;
      status_ = driver_.reserve_addresses(size, address);
      if (status_.ok()) range_ = {address, address + size};
      if (status_.code != Code::out_of_memory) return;
    }
  }

  Answer settle() override {
    if (status_.code == Code::out_of_memory) return {.refusal = Shortage::addresses};
    driver_.require(status_, "reserve addresses");
    if (!range_.empty()) heap_.add_range(range_);
    return {};
  }

 private:
  Driver& driver_;
  Heap& heap_;
  std::size_t needed_;
  std::size_t wanted_;
  Range range_;
  DeviceStatus status_;
};

}  // namespace

// One range for all large blocks fragments least, but a huge one for each of many heaps would use up the addresses. So
// only the default stream's is sure to be huge, and the others shrink as they multiply.
std::unique_ptr<Work> add_range_for(Context& context, Heap& heap, std::size_t size) {
  const bool is_isolated = heap.family() == Heap::Family::isolated;
  const std::size_t doublings = std::bit_width(context.ranges_by_end.size() / (is_isolated ? 64 : 4));
  const bool is_default = !is_isolated && heap.timeline().handle == nullptr;
  const std::size_t halvings = is_default ? 0 : std::min<std::size_t>(1 + 2 * doublings, 9);
  const std::size_t for_large = (2 * context.memory.quota.ceiling()) >> halvings;
  const std::size_t first = size > kLargestSmall ? for_large : std::max(kGiB / 8, for_large / 64);
  auto work = std::make_unique<AddRange>(context, heap, size, std::max({first, heap.address_space(), 4 * size}));
  work->reason = "a stream or a pool needed new addresses";
  return work;
}

}  // namespace warmalloc::internal
