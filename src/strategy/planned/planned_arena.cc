#include "strategy/planned/planned_arena.h"

#include <algorithm>
#include <utility>

namespace warmalloc::internal {

PlannedArena::PlannedArena(Context& context, std::shared_ptr<StreamClock> clock, PlannedShared& shared)
    : Arena(context, std::move(clock)),
      planner_(context, *this, large_, history_),
      shared_(shared),
      small_(context, *this),
      large_(context, *this) {
  shared_.arenas.reserve(shared_.arenas.size() + 1);
  shared_.supply.enrol(*this);
  shared_.arenas.push_back(this);
  if (shared_.frozen_by_user) planner_.freeze();
}

PlannedArena::~PlannedArena() {
  shared_.past_large_requests += counts().large;
  shared_.past_planned_requests += counts().planned;
  std::erase(shared_.arenas, this);
  shared_.supply.dismiss(*this);
}

// Serving from mapped memory

// How much the lists of small blocks may leave idle.
std::size_t PlannedArena::small_allowance() const { return 8 * kMiB + context().allocated.high_water() / 1024; }

Block* PlannedArena::take_small(std::size_t size) {
  if (Block* block = small_.heap().take(size)) return small_.adopt(block);
  // While the driver is being called anyway, a little growth lets every size keep its list.
  const bool may_grow = context().warmup || planner_.is_moving_in();
  if (may_grow && small_.idle_bytes() < small_allowance()) return nullptr;
  small_.merge_lists();
  return small_.adopt(small_.heap().take(size));
}

Block* PlannedArena::take_large(std::size_t size) {
  if (planner_.review_is_due() && !shared_.held_in_warmup) review();
  const std::optional<std::uint32_t> index = planner_.locate(size);
  Plan* plan = planner_.plan();
  if (plan == nullptr) return book(take_unplanned(size), index);

  if (index) {
    const Address address = plan->entry(*index).address;
    // A request that the plan leaves out outlives the step, and would be in the way of the slots.
    if (address == 0) return book(large_.take_outside(size, plan->addresses()), index);
    if (Block* block = plan->take(*index)) return book(block, index);
    if (large_.window_at({address, address + size})) return nullptr;
  }
  // A stray request keeps out of the plan's way if it can. A whole pass of them may as well have the plan's memory.
  if (!plan->is_lost()) {
    if (Block* block = large_.take_outside(size, plan->addresses())) return book(block, index);
  }
  plan->disengage();
  return book(take_unplanned(size), index);
}

void PlannedArena::review() {
  Budget& budget = shared_.supply.budget();
  // The fast path tells the budget nothing.
  if (planner_.plan() != nullptr && planner_.plan()->engaged()) budget.end_cycle(context().allocated.high_water());
  react(planner_.review());
}

// Optimizer state and gradients appear in the midst of a step, and by best fit they would stay there, cutting to pieces
// the room that far larger activations need. They have the sizes of the weights, so those sizes go to the top.
Block* PlannedArena::take_unplanned(std::size_t size) {
  constexpr std::size_t kFarLarger = 32;
  largest_request_ = std::max(largest_request_, size);
  lasting_sizes_.update(history_, shared_.supply.budget().cycles());
  const bool goes_to_top = size <= largest_request_ / kFarLarger && lasting_sizes_.contains(size);
  return goes_to_top ? large_.take_highest(size) : large_.take(size);
}

// Enters a large block that did not come by the fast path, and may be null, in the history and the plan.
Block* PlannedArena::book(Block* block, std::optional<std::uint32_t> index) {
  if (block == nullptr) return nullptr;
  block->state = Block::State::allocated;
  if (Plan* plan = planner_.plan()) {
    plan->note(index, block);
    if (block->slot == Block::kNoSlot && (!index || plan->entry(*index).address != 0)) planner_.note_miss();
  }
  if (block->slot == Block::kNoSlot) {
    ++unplanned_requests_;
    history_.extend();
  }
  block->serial = history_.note_request(block->size, block->address);
  const Meter& live = context().allocated;
  last_active_cycle_ = shared_.supply.budget().cycles();
  shared_.supply.budget().observe(live.current() + block->size, live.high_water());
  return block;
}

void PlannedArena::react(Planner::Outcome outcome) {
  if (outcome == Planner::Outcome::shapes_change) shared_.supply.budget().expect_changing_shapes();
  if (outcome != Planner::Outcome::planned) return;
  ++shared_.plans_made;
  for (PlannedArena* arena : shared_.arenas) {
    if (arena == this || !arena->planner_.is_following_plan()) arena->counts_when_planned_ = arena->counts();
  }
  shared_.supply.budget().forgive();
  if (context().warmup) context().set_warmup(false);
}

// Growing

Growth PlannedArena::grow(std::size_t size, Leeway leeway, Chores& chores) {
  if (size < kSmallestLarge) {
    Growth growth = fill(small_.heap(), find_window(small_.heap(), size, {}), Urge::surplus, leeway, chores);
    if (growth.refusal) {
      small_.merge_lists();
      if (Block* block = small_.heap().take(size)) growth = {.block = block};
    }
    if (small_.adopt(growth.block) != nullptr) note_pages_fetched();
    return growth;
  }

  const std::optional<std::uint32_t> index = planner_.locate(size);
  Plan* plan = planner_.plan();
  const Growth growth = grow_large(size, index, leeway, chores);
  if (growth.block == nullptr) return growth;
  note_pages_fetched();
  if (!planner_.is_moving_in()) shared_.supply.budget().note_driver_calls();
  if (plan != nullptr) plan->note_growth();
  // Blocks that the plan leaves out say nothing about it.
  if (!index || plan->entry(*index).address != 0) planner_.note_growth();
  book(growth.block, index);
  return growth;
}

Growth PlannedArena::grow_large(std::size_t size, std::optional<std::uint32_t> index, Leeway leeway, Chores& chores) {
  if (Plan* plan = planner_.plan(); plan != nullptr && index) {
    const Address address = plan->entry(*index).address;
    const auto window =
        address != 0 ? large_.window_at({address, address + size}) : find_window(large_, size, plan->addresses());
    // What the plan expects it will expect again, so taking its pages would only start a tug of war. The exception is
    // while blocks that should have had slots hold pages elsewhere.
    const bool overlapping = planner_.is_in_doubt() || planner_.straggler_bytes() > small_allowance();
    if (window) {
      Growth growth = fill(large_, window, overlapping ? Urge::borrow : Urge::surplus, leeway, chores);
      if (!growth.refusal) return growth;
    }
    plan->disengage();
    if (Block* block = large_.take(size)) return {.block = block};
  }
  return fill(large_, find_window(large_, size, {}), Urge::borrow, leeway, chores);
}

// A stream that keeps fetching back pages which others took from it is in a tug of war. It ends that by keeping them.
void PlannedArena::note_pages_fetched() {
  constexpr std::uint64_t kSoon = 8;
  const std::uint64_t cycle = shared_.supply.budget().cycles();
  if (std::exchange(was_robbed_, false) && cycle - last_fetch_cycle_ <= kSoon) keeps_pages_ = true;
  last_fetch_cycle_ = cycle;
}

std::optional<Window> PlannedArena::find_window(PagedHeap& heap, std::size_t size, const RangeSet& avoid) {
  if (auto window = heap.best_window(size, avoid)) return window;
  // One range for all large blocks fragments least, but a huge one for each of many streams would use up the addresses.
  constexpr std::size_t kMostHalvings = 8;
  const std::size_t halvings = std::min(shared_.arenas.size() - 1, kMostHalvings);
  const std::size_t first_range = &heap == &large_ ? (2 * context().ledger.ceiling()) >> halvings : kGiB / 4;
  if (!heap.add_range(size, std::max({first_range, heap.address_space(), 4 * size}))) return std::nullopt;
  return heap.best_window(size, avoid);
}

Growth PlannedArena::fill(PagedHeap& heap, const std::optional<Window>& window, Urge urge, Leeway leeway,
                          Chores& chores) {
  if (!window) return {.refusal = OutOfMemory::Cause::device};
  if (auto growth = shared_.supply.provide(heap, *window, urge, leeway, chores)) return *growth;
  return {.block = heap.fill(*window, leeway)};
}

// Giving up pages

void PlannedArena::expose_idle_memory() {
  if (Plan* plan = planner_.plan()) plan->disengage();
  small_.merge_lists();
}

void PlannedArena::offer(Urge urge, const PagedHeap& taker, std::vector<Source>& sources) {
  constexpr std::uint64_t kLongAgo = 32;
  if (shared_.supply.budget().cycles() - last_active_cycle_ > kLongAgo) keeps_pages_ = false;
  const bool for_other_stream = taker.clock() != clock();
  // Without a bound it would gather the pages of every short-lived stream, and the next would have to create more.
  const bool hoards = large_.mapped_bytes() > Budget::most_bytes(context().allocated.high_water());
  if (for_other_stream && keeps_pages_ && !hoards && urge != Urge::desperate) return;
  bool* robbed = for_other_stream ? &was_robbed_ : nullptr;

  Plan* plan = planner_.plan();
  if (plan != nullptr && urge != Urge::surplus) plan->disengage();
  sources.push_back({&large_, plan != nullptr && urge == Urge::surplus ? plan->addresses() : RangeSet(), robbed});
  if (urge == Urge::desperate || (for_other_stream && small_.live_bytes() == 0) ||
      small_.idle_bytes() > 2 * small_allowance()) {
    small_.merge_lists();
    sources.push_back({&small_.heap(), {}, robbed});
  }
}

std::size_t PlannedArena::release_idle(std::size_t wanted, Occasion occasion, Chores& chores) {
  // Releasing a page in order to create one elsewhere is a move by another name.
  if (occasion == Occasion::shortage && !context().options.page_moves) return 0;
  expose_idle_memory();
  const std::size_t large = large_.evict_bytes(wanted, chores);
  if (large > 0) planner_.note_release();
  return large + small_.heap().evict_bytes(excess(wanted, large), chores);
}

Tick PlannedArena::idle_until(Occasion occasion) {
  if (occasion == Occasion::shortage && !context().options.page_moves) return 0;
  expose_idle_memory();
  return std::max(large_.idle_until({}), small_.heap().idle_until({}));
}

// Reporting

void PlannedArena::regrant() {
  large_.regrant();
  small_.heap().regrant();
}

std::size_t PlannedArena::largest_free() {
  expose_idle_memory();
  if (large_.largest_free() >= kSmallestLarge) return large_.largest_free();
  return std::min(small_.heap().largest_free(), kSmallestLarge - context().options.alignment);
}

void PlannedArena::list(std::vector<ChunkInfo>& chunks) {
  if (Plan* plan = planner_.plan()) plan->disengage();
  large_.list(chunks);
  small_.heap().list(chunks);
}

}  // namespace warmalloc::internal
