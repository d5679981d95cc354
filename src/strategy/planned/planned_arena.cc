#include "strategy/planned/planned_arena.h"

#include <algorithm>
#include <utility>

#include "strategy/planned/drafting.h"
#include "strategy/planned/supply.h"

namespace warmalloc::internal {

PlannedArena::PlannedArena(Shared& shared, std::shared_ptr<Timeline> timeline)
    : Arena(shared.context, std::move(timeline)),
      own_track_(context().tuning, large_, false),
      shared_(shared),
      small_(context(), *this),
      large_(context(), *this, Heap::Family::large),
      among_arenas_(shared.arenas.insert(shared.arenas.begin(), this)),
      among_tracks_(shared.tracks.insert(shared.tracks.end(), &own_track_)) {}

PlannedArena::~PlannedArena() {
  shared_.of_closed_tracks.large += own_track_.counts().large;
  shared_.of_closed_tracks.planned += own_track_.counts().planned;
  shared_.arenas.erase(among_arenas_);
  shared_.tracks.erase(among_tracks_);
}

// Serving from its own free blocks

// How much the lists of small blocks may leave idle.
std::size_t PlannedArena::small_allowance() const {
  const std::size_t least = context().tuning.small_allowance;
  return least == 0 ? 0 : least + context().allocated.high_water() / kSmallAllowancePart;
}

Block* PlannedArena::take_small(std::size_t size) {
  Heap& heap = small_.heap_for(size);
  if (Block* block = heap.take(size)) return small_.note_taken(block);
  // While the driver is being called anyway, a little growth lets every size keep its list.
  const bool may_grow = context().in_warmup() || track().planner().state() == PlanState::backing;
  if (may_grow && small_.idle_bytes() < small_allowance()) return nullptr;
  small_.merge_lists();
  return small_.note_taken(heap.take(size));
}

Block* PlannedArena::take_large(std::size_t size) {
  Track& track = this->track();
  if (track.planner().review_is_due() && context().job != JobState::held) return nullptr;
  const std::optional<std::uint32_t> index = track.locate(size);
  if (track.planner().is_overwhelmed()) return book(take_unplanned(size, false));
  if (!index || track.slots()->plan()[*index].address == 0) return book(take_unplanned(size, index.has_value()));
  if (Block* block = track.slots()->take(*index, large_)) return book(block);
  return track.planner().is_following() ? nullptr : book(take_unplanned(size, false));
}

// For a request without a slot, which the plan may have expected.
Block* PlannedArena::take_unplanned(std::size_t size, bool is_expected) {
  // PyTorch counts exactly 1 MiB as small, so jobs keep such blocks among huge ones, where each would pin an extent.
  if (size == kSmallestLarge) {
    Block* block = small_.take_cached(size);
    return block != nullptr ? block : take_small(size);
  }
  Track& track = this->track();
  if (const RangeSet* kept = track.kept_addresses()) {
    // A request that the plan leaves out outlives the step, and would be in the way of the slots. A stray keeps out of
    // their way if it can, but a whole pass of strays may as well have the plan's memory.
    if (is_expected) return large_.take_outside(size, *kept);
    Block* block = track.slots()->follower().is_lost() ? nullptr : large_.take_outside(size, *kept);
    if (block != nullptr) return block;
  }
  track.disengage();
  return take_best_fit(size);
}

// A fence that is recorded only when a peer needs it would land behind later work.
void PlannedArena::fence_for_peers() {
  const RecentFrees* frees = large_.recent_frees();
  if (frees == nullptr || timeline()->life != Timeline::Life::permanent) return;
  if (frees->unfenced_bytes(timeline()->now) >= context().tuning.fence_batch) context().streams.stamp(*timeline());
}

Block* PlannedArena::take_best_fit(std::size_t size) {
  fence_for_peers();
  largest_request_ = std::max(largest_request_, size);
  const bool goes_to_top =
      size <= largest_request_ / kFarLarger && context().tuning.weights_to_top && weight_sizes_.contains(size);
  return goes_to_top ? large_.take_highest(size) : large_.take(size);
}

Block* PlannedArena::book(Block* block) {
  if (block == nullptr) return nullptr;
  weight_sizes_.note_request(block->size, track().history().live());
  large_bytes_booked_ += block->size;
  track().book(block);
  return block;
}

void PlannedArena::note_pending(Block* block) {
  if (block->size >= kSmallestLarge) block->track->note_pending(block);
  if (block->heap != &large_) small_.note_freed(block);
  pending_ += block->size;
}

// Growing

Answer PlannedArena::grow(std::size_t size, Leeway leeway) {
  Track& track = this->track();
  if (size >= kSmallestLarge && track.planner().review_is_due() && context().job != JobState::held) {
    const std::optional<Brief> brief = track.planner().review(shared_.is_steady());
    if (track.slots() != nullptr && !track.planner().has_plan()) track.drop_plans();
    return {.work = brief ? draft_plan(shared_, track, *brief) : nullptr};
  }
  shared_.arenas.splice(shared_.arenas.begin(), shared_.arenas, among_arenas_);
  return size < kSmallestLarge ? grow_small(size, leeway) : grow_large(size, leeway);
}

Answer PlannedArena::grow_small(std::size_t size, Leeway leeway) {
  const auto deliver = [this](Block* block) {
    small_.note_taken(block);
    return block->size == kSmallestLarge ? book(block) : block;
  };
  Heap& heap = small_.heap_for(size);
  if (leeway.is_short) small_.merge_lists();
  if (Block* block = heap.take(size)) return {.block = deliver(block)};
  return *supply(shared_, {.arena = *this, .heap = heap, .size = size, .leeway = leeway, .deliver = deliver});
}

Answer PlannedArena::grow_large(std::size_t size, Leeway leeway) {
  Track& track = this->track();
  Need need{.arena = *this, .heap = large_, .size = size, .leeway = leeway, .deliver = [this](Block* block) {
              return book(block);
            }};
  const std::optional<std::uint32_t> index = track.locate(size);
  const bool has_slot = index && track.slots()->plan()[*index].address != 0;
  if (has_slot && track.planner().is_following() && !track.planner().is_overwhelmed() && !leeway.is_desperate) {
    // What the plan expects it will expect again, so taking its extents would only start a tug of war, unless blocks
    // that should have had slots hold extents elsewhere.
    need.slot = track.slots()->plan()[*index].slot();
    need.may_borrow = track.planner().is_in_doubt();
    if (std::optional<Answer> answer = supply(shared_, need)) return std::move(*answer);
    need.slot.reset();
  }

  const bool is_expected = index && !has_slot && !leeway.is_short;
  if (Block* block = take_unplanned(size, is_expected)) return {.block = book(block)};
  if (size == kSmallestLarge) return grow_small(size, leeway);
  need.may_borrow = !is_expected;
  if (is_expected && track.kept_addresses() != nullptr) need.avoid = *track.kept_addresses();
  return *supply(shared_, need);
}

// Giving up memory

void PlannedArena::expose_idle_memory() {
  own_track_.disengage();
  small_.merge_lists();
}

// Releasing an extent in order to create one elsewhere is a move by another name.
bool PlannedArena::may_release(Occasion occasion) const {
  return occasion == Occasion::trim || context().options.page_moves;
}

Tick PlannedArena::idle_until(Occasion occasion) {
  if (!may_release(occasion)) return {};
  expose_idle_memory();
  return std::max({large_.idle_until(), small_.small().idle_until(), small_.tiny().idle_until()});
}

void PlannedArena::return_borrowed() {
  for (Heap* heap : {&large_, &small_.small(), &small_.tiny()}) heap->return_borrowed();
}

std::unique_ptr<Work> PlannedArena::release_idle(Release release) {
  if (!may_release(release.occasion)) return nullptr;
  expose_idle_memory();
  auto remap = std::make_unique<Remap>(context());
  for (Heap* heap : {&large_, &small_.small(), &small_.tiny()}) {
    const std::size_t evicted = remap->evict(*heap, release.bytes, {.unfinished_too = release.unfinished_too});
    if (heap == &large_ && evicted > 0) track().planner().note_release();
    release.bytes = excess(release.bytes, evicted);
  }
  remap->release();
  return remap->extents_evicted() > 0 ? std::move(remap) : nullptr;
}

void PlannedArena::release_addresses() {
  for (Heap* heap : {&large_, &small_.small(), &small_.tiny()}) heap->release_empty_ranges();
}

// Reporting

// Others have made more requests since its last than a few of its own steps would hold.
bool PlannedArena::is_resting() const {
  const std::size_t step = own_track_.slots() != nullptr ? own_track_.slots()->plan().length() : 0;
  return context().allocations - last_request_ > std::max(kLeastCoverage, kManyRepeats * step);
}

// After warmup the small heaps grow by larger extents, and the last of those is no surplus.
bool PlannedArena::has_surplus_of_small() const {
  return small_.idle_bytes() > small_allowance() + (context().in_warmup() ? 0 : context().tuning.extent);
}

bool PlannedArena::has_unfinished_memory() const {
  const Block* largest = large_.free_blocks().largest();
  return largest != nullptr && largest->freed_at > timeline()->done;
}

Heap& PlannedArena::heap(Heap::Family family) {
  if (family == Heap::Family::large) return large_;
  return family == Heap::Family::tiny ? small_.tiny() : small_.small();
}

std::size_t PlannedArena::address_space() const {
  return large_.address_space() + small_.small().address_space() + small_.tiny().address_space();
}

bool PlannedArena::holds_memory() const {
  return large_.holds_memory() || small_.small().holds_memory() || small_.tiny().holds_memory();
}

std::size_t PlannedArena::largest_free() const {
  const std::size_t large = large_.largest_free();
  return large > kSmallestLarge ? large : small_.largest_free(kSmallestLarge, context().options.alignment);
}

void PlannedArena::list(std::vector<ChunkInfo>& chunks) const {
  for (const Heap* heap : {&large_, &small_.small(), &small_.tiny()}) heap->list(chunks);
}

void PlannedArena::check() const {
  for (const Heap* heap : {&large_, &small_.small(), &small_.tiny()}) heap->check();
  own_track_.check();
  if (&shared_.joint->home() == &large_) shared_.joint->check();
}

}  // namespace warmalloc::internal
