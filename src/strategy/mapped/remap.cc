#include "strategy/mapped/remap.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

namespace warmalloc::internal {

using Code = DeviceStatus::Code;

std::size_t Remap::claim(Heap& heap, const Window& window, std::size_t unit, Range bounds) {
  const std::size_t page = context_.memory.page_size();
  origin_ = context_.range_at(window.range.begin)->range.begin;
  const Range wanted = intersection(
      {origin_ + round_down(window.range.begin - origin_, unit), origin_ + round_up(window.range.end - origin_, unit)},
      {round_down(bounds.begin, page), round_up(std::min(bounds.end, SIZE_MAX / 2), page)});
  window_ = window.range;
  Range whole = window.range;
  std::size_t missing = 0;
  for (const Block* block = window.first; block != nullptr && block->address < window_.end; block = block->above) {
    if (!is_hole(block)) continue;
    const Range hole = holes_.emplace_back(intersection(block->range(), wanted));
    whole = {std::min(whole.begin, hole.begin), std::max(whole.end, hole.end)};
    missing += hole.size();
  }
  claimed_ = heap.claim(window.first, whole);
  return missing;
}

// Smallest free blocks first, as they are the least likely to be of use where they are.
std::size_t Remap::evict(Heap& heap, std::size_t bytes, const Eviction& which) {
  if (bytes == 0) return 0;
  std::vector<std::pair<Block*, Range>> chosen;
  std::vector<Range> extents;
  std::size_t total = 0;
  std::size_t visited = 0;
  const std::optional<RangeSet> unfinished = which.unfinished_too ? std::nullopt : heap.unfinished_parts();
  heap.free_blocks().for_each_fit(context_.memory.page_size(), [&](Block* block) {
    const bool is_off_limits = !which.unfinished_too && block->freed_at > heap.timeline().done;
    if (is_off_limits && !unfinished) return ++visited < which.most_blocks;
    context_.memory.pages.for_each_movable(block->range(), [&](Range place, const Extent& extent) {
      if (is_off_limits && unfinished->overlaps(place)) return true;
      const bool is_kept = which.keep != nullptr && which.keep->overlaps(place);
      if (is_kept || (extent.kind == Extent::Kind::host && !which.on_host_too)) return true;
      if (!chosen.empty() && chosen.back().first == block && chosen.back().second.begin == place.end) {
        chosen.back().second.begin = place.begin;
      } else {
        chosen.emplace_back(block, place);
      }
      extents.push_back(place);
      total += extent.size;
      return total < bytes;
    });
    return total < bytes && ++visited < which.most_blocks;
  });

  // Within a block they come highest first, and a block keeps its record for what is left below a cut.
  Tick tick{};
  for (const auto& [block, place] : chosen) {
    tick = std::max(tick, block->freed_at);
    evicted_.push_back(heap.claim(block, place));
  }
  for (const Range place : extents) transaction_.vacate(place);
  extents_evicted_ += extents.size();
  // Otherwise only finished extents were chosen, whatever the ticks of their blocks.
  if (which.unfinished_too && tick > heap.timeline().done) tickets.push_back({heap.owner().timeline(), tick});
  return total;
}

void Remap::part_from_next_block(std::size_t unit) {
  const Range last = holes_.back();
  const Address cut = origin_ + round_down(window_.end - origin_, unit);
  if (cut <= last.begin || cut >= last.end) return;
  holes_.back().end = cut;
  holes_.push_back({cut, last.end});
}

void Remap::back(std::size_t extent_size, bool may_use_host, Deliver deliver) {
  deliver_ = std::move(deliver);
  transaction_.back(holes_, extent_size, may_use_host, origin_);
  if (transaction_.is_refused()) tickets.clear();
}

void Remap::release() {
  if (context_.memory.reserve.floor() == 0) transaction_.release_vacated();
}

void Remap::run() noexcept {
  if (synchronizes_) synchronized_ = context_.memory.driver.synchronize();
  if (synchronized_.code == Code::unsupported) synchronized_ = {};
  if (synchronized_.ok()) transaction_.run();
}

Answer Remap::settle() {
  transaction_.settle();
  for (Block* block : evicted_) block->heap->restore(block);
  Heap* heap = claimed_ != nullptr ? claimed_->heap : nullptr;
  Block* backed = claimed_ != nullptr ? heap->restore(claimed_) : nullptr;
  if (synchronized_.code != Code::capturing) context_.memory.driver.require(synchronized_, "wait for its streams");
  if (!transaction_.succeeded() || backed == nullptr) return {.refusal = transaction_.outcome()};
  return {.block = deliver_(heap->carve(backed, window_))};
}

AddRange::AddRange(Context& context, Heap& heap, std::size_t needed, std::size_t wanted)
    : driver_(context.memory.driver),
      heap_(heap),
      needed_(round_up(needed, context.memory.page_size())),
      wanted_(round_up(std::max(needed, wanted), context.memory.page_size())) {}

void AddRange::run() noexcept {
  for (const std::size_t size : {wanted_, needed_}) {
    Address address = 0;
    status_ = driver_.reserve_addresses(size, address);
    if (status_.ok()) range_ = {address, address + size};
    if (status_.code != Code::out_of_memory) return;
  }
}

Answer AddRange::settle() {
  if (status_.code == Code::out_of_memory) return {.refusal = Shortage::addresses};
  driver_.require(status_, "reserve addresses");
  if (!range_.empty()) heap_.add_range(range_);
  return {};
}

// One range for all large blocks fragments least, but a huge one for each of many heaps would use up the addresses. So
// only the default stream's is sure to be huge, and the others shrink as they multiply.
std::unique_ptr<Work> add_range_for(Context& context, Heap& heap, std::size_t size, bool for_small_blocks) {
  const bool is_pools = heap.family() == Heap::Family::pool;
  const std::size_t doublings = std::bit_width(context.ranges_by_end.size() / (is_pools ? 64 : 4));
  const bool is_default = !is_pools && heap.timeline().handle == nullptr;
  const std::size_t halvings = is_default ? 0 : std::min<std::size_t>(1 + 2 * doublings, 9);
  const std::size_t first = for_small_blocks ? kGiB / 8 : (2 * context.memory.quota.ceiling()) >> halvings;
  auto work = std::make_unique<AddRange>(context, heap, size, std::max({first, heap.address_space(), 4 * size}));
  work->reason = "a stream or a pool needed new addresses";
  return work;
}

}  // namespace warmalloc::internal
