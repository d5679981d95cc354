// The shapes of new extents, chosen so that they pin no more memory than those of expandable segments would.
#include <algorithm>

#include "strategy/mapped/miss.h"

namespace warmalloc::internal {
namespace {

using Role = MappedArena::Role;

// Replacing an extent takes an unmap, and a wait for the stream if it has not finished with the gap.
bool may_replace_oversize(const Miss& miss, const Window& window) {
  const bool is_finished = window.first->freed_at <= miss.arena.timeline()->done;
  return !miss.context.frozen() && miss.arena.may_move() && (is_finished || miss.may_wait_for(*miss.arena.timeline()));
}

// Moves the window up to `shifted`. Other blocks keep out of the padding below it, so that they lie as they would have
// without it, only higher.
void shift_up(Heap& heap, Window& window, Range shifted) {
  if (shifted.begin > window.first->address) {
    Block* padding = heap.carve(window.first, {window.first->address, shifted.begin});
    padding->state = Block::State::padding;
    window.first = padding->above;
  }
  window.range = shifted;
}

// Whether so little of `range` has ordinary extents, such as that of a neighbour's tail, that they are worth replacing.
bool is_mostly_new(const PageTable& pages, Range range) {
  return pages.in_cells().count(range) <= range.size() / kReplacedPart;
}

// A huge block that takes new memory gets one extent, which RDMA needs, and which saves most of the driver's time in
// loading a model. While the job is loading, the block moves up to where its neighbour's extent ends, and has its last
// page to itself. Otherwise the extent is of the pages that lie wholly within the block. Returns those pages, if any.
Range pages_of_its_own(const Miss& miss, Window& window) {
  Context& context = miss.context;
  const PageTable& pages = context.memory.pages;
  const Range fit = window.range;
  Address begin = fit.begin;
  for (const auto& [place, extent] : pages.extents_in({fit.begin, fit.begin + 1})) {
    if (place.begin < window.first->address) begin = place.end;
  }
  const Range inner = pages.pages_within({begin, fit.end});
  if (inner.empty() || !pages.is_oversize(inner) || !is_mostly_new(pages, inner)) return {};

  const Range shifted{inner.begin, inner.begin + miss.size};
  const Range padded = pages.pages_around(shifted);
  const bool may_shift = !miss.slot && fit.begin - window.first->address < context.memory.page_size() &&
                         padded.end <= window.first->end() && is_mostly_new(pages, padded);
  const bool exists = may_shift && pages.missing(shifted) == 0 && pages.oversize_split_by(shifted).empty();
  if (!exists) {
    const AddressRange& around = *context.range_at(fit.begin);
    const bool is_fresh = (fit.begin - around.range.begin) / pages.cell_size() + 1 >= around.cells_touched;
    if (!is_fresh && context.rations.huge_blocks_come_and_go()) return {};
    // Slots overlap, so the plan's next round would replace the extent, unless the job releases it before.
    if (miss.slot && !context.rations.cache_is_emptied_often()) return {};
    if (!may_shift || !miss.heap().is_loading() || !context.rations.take_padding(padded.end - fit.end, miss.size))
      return inner;
  }
  shift_up(miss.heap(), window, shifted);
  if (padded.end != fit.end) context.range_at(fit.begin)->has_departed = true;
  window.missing = pages.missing(shifted);
  return padded;
}

}  // namespace

Layout choose_layout(const Miss& miss, Window& window) {
  Context& context = miss.context;
  const Memory& memory = context.memory;
  const std::size_t page = memory.page_size();
  const std::size_t cell = memory.pages.cell_size();
  // A capture cannot trade the reserve's extents for smaller ones, so it takes them as they are.
  if (context.frozen() && miss.retry.was_refused && memory.reserve.largest() > page) {
    const Address first_page = memory.pages.pages_around(window.range).begin;
    return {.origin = memory.pages.mapped().first_gap(first_page, page), .unit = cell, .fill = cell};
  }

  const Address origin = context.range_at(window.range.begin)->range.begin;
  Layout layout{.origin = origin, .unit = cell, .replaces_oversize = may_replace_oversize(miss, window)};
  if (miss.size <= kLargestSmall) layout.unit = page;
  if (miss.size <= kLargestSmall || miss.arena.role() == Role::pool || miss.tier() == Tier::host) return layout;

  if (miss.size >= kOwnExtentFrom && layout.replaces_oversize && memory.driver.has_extents() &&
      !miss.may_not_fit(miss.size)) {
    layout.whole = pages_of_its_own(miss, window);
  }
  const std::size_t peak = std::max(miss.live_peak(), context.allocated.current() + context.pending.bytes());
  const std::size_t fine = context.extent_size_at(peak);
  if (fine < cell) {
    // Streams that share have to fit into what the others leave, and their plan soon ends their moves.
    const std::size_t bytes = excess(window.missing, layout.whole.size());
    if (!context.streams_share && !miss.retry.was_refused && !context.rations.take_fine_extents(bytes / fine))
      return layout;
    layout.unit = fine;
  }
  // A block with an extent of its own maps ahead only if its tail needs an extent anyway, and never to a new peak.
  const bool maps_ahead =
      layout.whole.empty() || (miss.heap().lacks_tail(window.first, window.range.end) &&
                               memory.quota.held() + window.missing + cell <= memory.quota.reserved().high_water());
  if (maps_ahead && !miss.retry.was_refused) {
    // There can be thousands of tags, each with one block, so a tag's heap maps little ahead while it is small.
    layout.fill = miss.arena.role() == Role::stream ? cell : (window.range.begin - origin) / kTagFillPart;
  }
  return layout;
}

}  // namespace warmalloc::internal
