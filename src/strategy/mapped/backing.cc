// Puts memory behind a request's addresses: idle extents that are moved there from elsewhere, or new ones.
#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "strategy/mapped/miss.h"

namespace warmalloc::internal {
namespace {

using Role = MappedArena::Role;

bool always_shares(const Context& context) {
  return context.streams_share && context.options.stream_waits == StreamWaits::always;
}

// How much of a growth by `bytes` would set a new peak of reserved memory that moves could avoid.
std::size_t over_budget(const Miss& miss, std::size_t bytes) {
  Context& context = miss.context;
  // Streams that are short use up the room first, since they may not wait for each other while there is any.
  if (context.streams_share && !always_shares(context)) return 0;
  context.move_budget.note_pending(context.pending.bytes());
  return context.move_budget.excess(context.memory.quota, bytes, miss.live_peak(), !context.streams_share);
}

// Where a request may take idle extents from.
struct Sources {
  std::vector<Heap*> heaps{};
  bool spares_plan = false;       // The extents that the request's plan will use stay.
  bool waits_for_others = false;  // The host may wait for other streams than the request's.
  std::size_t most_gaps = kMostVisits;
};

void evict_from(const Miss& miss, Remap& remap, const Sources& sources, Eviction which) {
  const std::size_t bytes = which.bytes;
  for (Heap* heap : sources.heaps) {
    if (remap.bytes_moved() >= bytes) return;
    Timeline& timeline = heap->timeline();
    const bool may_wait =
        miss.may_wait_for(timeline) && (sources.waits_for_others || &timeline == miss.arena.timeline().get());
    if ((which.unfinished_too && !may_wait) || heap->mapped_bytes() == 0) continue;
    miss.context.streams.poll_once(timeline, miss.context.allocations);
    which.bytes = bytes - remap.bytes_moved();
    const bool has_lost = remap.evict(*heap, heap->largest_gaps(sources.most_gaps), which) > 0;
    if (has_lost && &heap->owner() != &miss.arena) static_cast<MappedArena&>(heap->owner()).note_loss();
  }
}

// Evicts until `bytes` have been moved in all. Extents that need no wait come first, and those on the host never move.
// Within a heap, eviction starts at the far end of the largest gap, since best fit comes to that last.
void evict(const Miss& miss, Remap& remap, const Sources& sources, std::size_t bytes) {
  const RangeSet* keep = sources.spares_plan ? miss.arena.planned_addresses() : nullptr;
  const bool spares_tails = !miss.may_not_fit(miss.missing());
  for (const bool unfinished_too : {false, true})
    evict_from(miss, remap, sources, {bytes, unfinished_too, Extent::Kind::device, spares_tails, keep});
}

// Whether some extent has been evicted from a heap that will probably want it back.
bool will_be_missed(const Miss& miss, const Remap& remap) {
  bool is_from_side_stream = false;
  for (const Block* block : remap.evicted()) {
    const MappedArena& donor = MappedArena::of(*block);
    if (&donor == &miss.arena || !donor.is_resting()) return true;
    if (donor.role() != Role::stream || donor.timeline()->life != Timeline::Life::permanent) continue;
    if (donor.timeline()->handle == nullptr) return true;
    is_from_side_stream = true;
  }
  // Side streams that take turns use the same addresses from their second turn on, and then need no more moves.
  return is_from_side_stream && !miss.arena.takes_turns(Turns::unknown);
}

// These moves only keep the peak of reserved memory down. They are limited to the allowance, except for two kinds that
// come to an end by themselves.
void move_optional(const Miss& miss, Remap& remap, std::size_t lacking) {
  Context& context = miss.context;
  MoveBudget& budget = context.move_budget;
  const std::size_t wanted = over_budget(miss, lacking);
  if (wanted == 0) return;
  const std::size_t extents_before = remap.extents_evicted();

  Sources sources{.spares_plan = miss.slot.has_value(), .waits_for_others = always_shares(context)};
  for (MappedArena* donor : miss.donors) {
    const bool can_spare = context.streams_share || donor->is_resting();
    if (can_spare && donor->may_move()) sources.heaps.push_back(&donor->heap_for(miss.size));
  }
  // What a minor heap could save is not worth a wait for its stream, in a server that may have dozens of them.
  const bool is_major = miss.slot || context.streams_share || 2 * miss.heap().mapped_bytes() >= context.memory.in_use();
  if (miss.arena.may_move() && is_major) sources.heaps.push_back(&miss.heap());

  // The first kind follows a plan: to its slots, which ends with its first round, or for the requests that a packed
  // plan has pushed out of their best fit. Without these moves the job would hold the plan's memory beside what it had.
  const bool follows_plan = miss.slot || miss.has_packed_plan;
  const std::size_t affordable = budget.affordable_extents() * context.memory.pages.cell_size();
  evict(miss, remap, sources, follows_plan ? wanted : std::min(wanted, affordable));

  // The second kind takes extents from above the heap's highest block. Each such move fills a hole and leaves none, and
  // so brings back what detours have mapped beyond the reach of best fit.
  const Block* top = miss.heap().gaps().largest();
  if (!miss.slot && miss.arena.may_move() && top != nullptr && top->above == nullptr)
    evict(miss, remap, {.heaps = {&miss.heap()}, .most_gaps = 1}, wanted);

  if (remap.bytes_moved() == 0 || miss.may_not_fit(lacking)) return;
  budget.charge(remap.extents_evicted() - extents_before, 0);
  // Memory that has been left for good needs moving only once, so more slack would save no moves.
  if (!miss.slot && miss.is_steady && will_be_missed(miss, remap)) {
    budget.note_moving_step({context.allocations, context.allocations + context.step}, context.memory.quota.held(),
                            miss.live_peak());
  }
}

// Growing would not fit, so any idle extent will do.
void move_forced(const Miss& miss, Remap& remap, std::size_t missing, std::size_t lacking) {
  const std::size_t replaced = remap.bytes_evicted() - remap.bytes_moved();
  const std::size_t forced =
      miss.retry.was_refused ? lacking : excess(missing, miss.context.memory.likely_room() + replaced);
  if (remap.bytes_moved() >= forced) return;
  const bool is_sure = miss.cannot_fit(missing);
  std::vector<MappedArena*> arenas{&miss.arena};
  arenas.insert(arenas.end(), miss.donors.begin(), miss.donors.end());
  std::erase_if(arenas, [&](const MappedArena* arena) { return !is_sure && !arena->may_move(); });

  Sources sources{.waits_for_others = is_sure, .most_gaps = miss.retry.was_refused ? SIZE_MAX : kMostVisits};
  for (MappedArena* arena : arenas) {
    arena->expose_idle_memory();
    sources.heaps.push_back(&arena->large());
  }
  for (MappedArena* arena : arenas) sources.heaps.push_back(&arena->small());
  // A plan would only fetch its own extents back, so those come last.
  for (const bool spares_plan : {true, false}) {
    sources.spares_plan = spares_plan;
    if (miss.slot || !spares_plan) evict(miss, remap, sources, forced);
  }
}

// Expandable segments would have created an extent for each cell that the heap comes to for the first time. The bounds
// on moves and on fine extents are in proportion to that count.
void note_touched(const Miss& miss, Range range) {
  Context& context = miss.context;
  AddressRange& around = *context.range_at(range.begin);
  const std::size_t cell = miss.size <= kLargestSmall ? context.memory.page_size() : context.memory.pages.cell_size();
  const std::size_t cells = (range.end - around.range.begin + cell - 1) / cell;
  const auto advance = [&](std::size_t& mark) { return excess(cells, std::exchange(mark, std::max(mark, cells))); };
  const std::size_t fresh = advance(around.cells_touched);
  advance(around.cells_cached);
  context.move_budget.earn(fresh);
  context.rations.earn(fresh);
  if (!miss.follows_best_fit || miss.slot) return;
  // Displaced blocks can push the heap far beyond where best fit alone would have gone, so that much is not believed.
  const std::size_t most = miss.has_blocked_slots ? miss.live_peak() + miss.live_peak() / kLevelPart : SIZE_MAX;
  context.move_budget.note_best_fit_growth(advance(around.cells_of_best_fit) * cell, most);
}

// A job that is overflowing is refused many times in each step, and a try would throw the evicted extents away each
// time. So the driver's word is taken that the device is full.
bool would_overflow(const Miss& miss, const Remap& remap, std::size_t missing) {
  const Memory& memory = miss.context.memory;
  return miss.tier() == Tier::device && memory.quota.on_host().current() > 0 && miss.retry.knows_free_memory &&
         missing > remap.bytes_evicted() + memory.likely_room();
}

// For Work::reason.
const char* reason_for(const Miss& miss, const Remap& remap, std::size_t missing) {
  if (miss.arena.role() != Role::stream) return nullptr;
  const std::size_t reserved = miss.context.memory.quota.reserved().current();
  if (remap.extents_evicted() == 0 && reserved + missing <= miss.context.emptied_from) {
    return "empty_cache gives back memory that the next step needs again";
  }
  if (miss.is_backing_plan) return nullptr;
  if (remap.extents_evicted() == 0) return "the job needs more memory than is reserved";
  return miss.may_not_fit(missing) ? "the device is nearly full, so idle memory is moved to where it is needed"
                                   : "requests do not fit where memory is idle, so it is moved; shapes may be changing";
}

}  // namespace

bool may_wait_for_others(const Miss& miss) {
  if (miss.arena.role() == Role::pool) return false;
  return miss.cannot_fit(miss.missing()) ||
         (always_shares(miss.context) && miss.arena.may_move() && over_budget(miss, miss.missing()) > 0);
}

Answer back(const Miss& miss, Window window) {
  Context& context = miss.context;
  const Memory& memory = context.memory;
  if (memory.pages.in_cells().count(window.range) < miss.size || miss.heap().lacks_tail(window.first, window.range.end))
    context.look_for_registration_cache();
  if (miss.slot) context.range_at(window.range.begin)->has_departed = true;
  Layout layout = choose_layout(miss, window);
  if (!miss.may_not_fit(window.missing + memory.pages.cell_size()))
    layout.tail = miss.heap().tail_page(window.first, window.range.end);
  const bool replaces = layout.replaces_oversize && !memory.pages.oversize_split_by(window.range).empty();
  if (window.missing == 0 && memory.pages.missing(layout.tail) == 0 && !replaces)
    return {.block = miss.deliver(miss.heap().carve(window.first, window.range))};

  note_touched(miss, {window.range.begin, std::max(window.range.end, layout.tail.end)});
  auto remap = std::make_unique<Remap>(context);
  const std::size_t missing = remap->claim(miss.heap(), window, layout);
  context.move_budget.charge(remap->extents_evicted(), remap->bytes_evicted());
  if (!context.frozen() && miss.arena.role() != Role::pool && miss.tier() != Tier::host) {
    // What neither the reserve nor the extents that are replaced in the window can provide.
    const std::size_t lacking = excess(missing, memory.reserve.mappable_bytes() + remap->bytes_evicted());
    move_optional(miss, *remap, lacking);
    if (miss.may_not_fit(missing)) move_forced(miss, *remap, missing, lacking);
    if (would_overflow(miss, *remap, missing)) {
      remap->settle();
      return {.refusal = Shortage::device};
    }
  }
  if (remap->has_evicted_oversize()) context.rations.note_oversize_evicted();
  remap->reason = reason_for(miss, *remap, missing);
  remap->back(miss.tier(), miss.deliver);
  return {.work = std::move(remap)};
}

}  // namespace warmalloc::internal
