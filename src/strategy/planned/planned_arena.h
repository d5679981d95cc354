// One stream's memory under the strategy `planned`.
#pragma once

#include <cstddef>
#include <memory>

#include "strategy/mapped/miss.h"
#include "strategy/planned/planned.h"
#include "strategy/planned/size_lists.h"

namespace warmalloc::internal {

// A mapped arena with two faster ways than best fit: size lists for small blocks, and a plan for large ones.
class PlannedArena final : public MappedArena {
 public:
  PlannedArena(PlannedPolicy& policy, std::shared_ptr<Timeline> timeline);
  ~PlannedArena() override { policy_.remove_track(among_tracks_); }

  // The rarer cases of `take` and `put` are functions of their own, so that the common ones save no registers.
  Block* take(std::size_t size) override {
    note_request();
    if (size <= kLargestSmall) {
      Block* block = lists_.pop(size);
      return block != nullptr ? note_small(block) : take_small(size);
    }
    return own_track_.slots() != nullptr ? take_planned(size) : take_large(size);
  }

  void put(Block* block) noexcept override {
    if (block->size <= kLargestSmall) {
      small_live_ -= block->size;
      lists_.push(block);
    } else if (!block->track->put(block)) {
      put_in_heap(block);
    }
  }

  Answer grow(std::size_t size, Retry retry) override;
  void note_pending(Block* block) override;
  void put_finished(Block* block) noexcept override;

  std::unique_ptr<Work> release_idle(Eviction which) override;
  void expose_idle_memory() override;
  const RangeSet* planned_addresses() const override { return track().planned_addresses(); }
  std::size_t largest_free() const override;
  void check() const override;

 private:
  // The track that is in use.
  Track& track() { return context().streams_share ? policy_.joint_track() : own_track_; }
  const Track& track() const { return context().streams_share ? policy_.joint_track() : own_track_; }
  bool review_is_due() const { return track().review_is_due() && context().job != JobState::held; }
  bool may_detour() {
    const Memory& memory = context().memory;
    return context().move_budget.has_lead(memory.quota, memory.pages.cell_size()) && track().closure().is_closed;
  }
  Miss miss_for(std::size_t size, Retry retry, Deliver deliver);
  Block* note_small(Block* block) {
    if (block != nullptr) small_live_ += block->size;
    return block;
  }
  [[gnu::noinline]] Block* take_small(std::size_t size);
  [[gnu::noinline]] Block* take_planned(std::size_t size);
  [[gnu::noinline]] Block* take_large(std::size_t size);
  [[gnu::noinline, gnu::flatten]] void put_in_heap(Block* block) noexcept { large().put(block); }
  Answer grow_large(std::size_t size, Retry retry);

  PlannedPolicy& policy_;
  std::size_t small_live_ = 0;  // In bytes, as is its peak.
  std::size_t small_peak_ = 0;
  std::size_t pending_blocks_ = 0;  // About how many of the arena's large blocks are pending.
  Track own_track_;
  SizeLists lists_;
  PlannedPolicy::Tracks::iterator among_tracks_;
};

}  // namespace warmalloc::internal
