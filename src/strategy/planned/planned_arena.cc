#include "strategy/planned/planned_arena.h"

#include <algorithm>
#include <utility>

namespace warmalloc::internal {

PlannedArena::PlannedArena(PlannedPolicy& policy, std::shared_ptr<Timeline> timeline)
    : MappedArena(policy.context(), std::move(timeline), Role::stream),
      policy_(policy),
      own_track_(large(), false),
      among_tracks_(policy.add_track(own_track_)) {}

// Serving from memory that is there

Block* PlannedArena::take_small(std::size_t size) {
  if (Block* block = small().take(size)) return note_small(block);
  // In warmup, while the driver is being called anyway, a little growth lets every size keep its list. Merging the
  // lists in each step would be slow, and would lay the heap out anew each time.
  small_peak_ = std::max(small_peak_, small_live_);
  const bool is_steady = policy_.review_peak();
  const bool may_grow = !is_steady && context().memory.likely_room() > kSmallAllowance;
  if (may_grow && small().mapped_bytes() < small_peak_ + kSmallAllowance) return nullptr;
  lists_.merge();
  Block* block = small().take(size);
  return note_small(block != nullptr || !may_detour() ? block : small().take_backed(size));
}

Block* PlannedArena::take_planned(std::size_t size) {
  Block* block = own_track_.take_next(size);
  return block != nullptr ? block : take_large(size);
}

Block* PlannedArena::take_large(std::size_t size) {
  if (review_is_due()) return nullptr;  // A review may lead to work, which only `grow` can answer with.
  Track& track = this->track();
  if (Slots* slots = track.slots()) {
    if (const auto entry = track.locate(size)) return track.record(slots->take(*entry, large()), entry);
    slots->disengage();
  }
  // PyTorch takes its finished blocks back at each request, and best fit has to see the same gaps as there.
  if (pending_blocks_ > 0 && !context().streams_share) context().collect_pending();
  if (prefers_chunks(size)) return nullptr;
  Block* block = large().take(size);
  // A huge block may have an oversize extent waiting for it, which only `grow` would find.
  if (block == nullptr && size < kOwnExtentFrom && may_detour()) {
    block = large().take_backed(size);
    track.note_detour();
  }
  return track.record(block, std::nullopt);
}

void PlannedArena::note_pending(Block* block) {
  if (block->size <= kLargestSmall) {
    small_live_ -= block->size;
  } else {
    block->track->note_pending(block);
    // Another stream may take the block over while they share, and this arena would not hear of it.
    if (!context().streams_share) ++pending_blocks_;
  }
}

void PlannedArena::put_finished(Block* block) noexcept {
  if (block->size > kLargestSmall) pending_blocks_ = context().pending.bytes() > 0 ? excess(pending_blocks_, 1) : 0;
  block->heap->put(block, block->freed_at);
}

// Growing

Answer PlannedArena::grow(std::size_t size, Retry retry) {
  if (!prefers_chunks(size) && policy_.review_sharing(*this, size, retry)) return {};
  if (size > kLargestSmall) return grow_large(size, retry);
  if (retry.was_refused) lists_.merge();
  Miss miss = miss_for(size, retry, [this](Block* block) { return note_small(block); });
  miss.may_detour = may_detour();
  return *serve(miss);
}

Answer PlannedArena::grow_large(std::size_t size, Retry retry) {
  Track& track = this->track();
  // Side streams that take turns use each other's addresses, and a plan would hold each to its own.
  const bool may_plan = !takes_turns(Turns::taken);
  track.allow_plans(may_plan);
  if (review_is_due()) {
    const std::optional<StepCriteria> criteria = track.review();
    if (track.planner().is_backing_or_following()) context().move_budget.note_planned(track.slots()->plan().length());
    return {.work = criteria && may_plan ? draft_plan(policy_, track, *criteria) : nullptr};
  }
  track.disengage();
  // Other threads may have changed the track, or the plan, by the time that the block is there.
  Miss miss = miss_for(size, retry,
                       [this](Block* block) { return this->track().record(block, this->track().locate(block->size)); });
  std::optional<Answer> answer;
  if (const std::optional<std::uint32_t> entry = track.locate(size); entry && !retry.was_refused_twice) {
    miss.slot = track.slots()->plan()[*entry].slot();
    answer = serve(miss);
    if (!answer) track.has_blocked_slots = true;
  }
  if (!answer) {
    miss.slot.reset();
    miss.may_detour = may_detour();
    if (miss.may_detour) track.note_detour();
    miss.follows_best_fit = track.follows_best_fit();
    miss.has_packed_plan = track.is_packed;
    miss.has_blocked_slots = track.has_blocked_slots;
    answer = serve(miss);
  }
  if (answer->work != nullptr && !answer->work->asks_for_free_memory) {
    track.note_growth();
    // A plan's moves need no allowance, so one that the job has left could go on trading extents with it for ever.
    if (track.planner().state() == PlanState::diverted && context().move_budget.is_overdrawn()) track.drop_plan();
  }
  return std::move(*answer);
}

Miss PlannedArena::miss_for(std::size_t size, Retry retry, Deliver deliver) {
  context().step = track().closure().step * (context().allocations / (track().history().total() + 1));
  return {.context = context(),
          .arena = *this,
          .size = size,
          .retry = retry,
          .deliver = std::move(deliver),
          .is_steady = policy_.review_peak(),
          .is_backing_plan = track().planner().state() == PlanState::backing};
}

// Giving up memory

void PlannedArena::expose_idle_memory() {
  own_track_.disengage();
  lists_.merge();
}

std::unique_ptr<Work> PlannedArena::release_idle(Eviction which) {
  std::unique_ptr<Work> work = MappedArena::release_idle(which);
  if (work != nullptr) track().note_release();
  return work;
}

// Reporting

std::size_t PlannedArena::largest_free() const { return std::max(MappedArena::largest_free(), lists_.largest()); }

void PlannedArena::check() const {
  MappedArena::check();
  own_track_.check();
  if (&policy_.joint_track().home() == &own_track_.home()) policy_.joint_track().check();
}

}  // namespace warmalloc::internal
