// One sequence of large requests, and its plan.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "planning/closure.h"
#include "planning/history.h"
#include "planning/planner.h"
#include "strategy/planned/slots.h"

namespace warmalloc::internal {

// Each stream has a track of its own. While streams share, they all use one *joint* track instead.
class Track {
 public:
  struct Counts {
    std::uint64_t large = 0;    // Requests.
    std::uint64_t planned = 0;  // Those of them that got their slots.
  };

  // Plans are laid out in the addresses of `home`.
  Track(Heap& home, bool is_joint) : home_(home), is_joint_(is_joint) {}

  // The fast path, for a track that has a plan. Returns null unless the plan is engaged and expects this request.
  Block* take_next(std::size_t size) {
    Block* block = slots_->take_next(size);
    if (block == nullptr) return nullptr;
    block->track = this;
    block->serial = history_.note_request(size, block->address);
    return block;
  }

  // Records a free. Returns whether the plan has taken the block back. If not, the block goes to its heap.
  bool put(Block* block) noexcept {
    history_.note_free(block->serial, block->size);
    return block->slot != Block::kNoSlot && slots_->put(block);
  }

  // The plan's entry for the next request, if it has one.
  std::optional<std::uint32_t> locate(std::size_t size) const {
    return slots_ != nullptr ? slots_->locate(size, history_.live()) : std::nullopt;
  }
  // Records a request that `take_next` has not served, and returns its block. Null is passed through.
  Block* record(Block* block, std::optional<std::uint32_t> entry) {
    if (block == nullptr) return nullptr;
    block->state = Block::State::allocated;
    block->track = this;
    if (slots_ != nullptr) slots_->note(entry, block);
    if (block->slot == Block::kNoSlot) {
      planner_.note_unplanned();
      ++unplanned_;
      if (may_plan_) history_.extend();
    }
    block->serial = history_.note_request(block->size, block->address);
    return block;
  }
  // The block has been freed, but other streams may still use it.
  void note_pending(Block* block);
  // A request has needed the driver, or idle memory has been released.
  void note_growth();
  void note_release() { planner_.note_release(history_.end()); }
  void mark_step() { history_.mark_step(); }

  bool review_is_due() const { return !is_drafting && planner_.review_is_due(history_.end()); }
  // Judges the round that has ended. Returns criteria if the history should now be searched for a step.
  std::optional<StepCriteria> review();
  StepCriteria review_when_told(const Tuning& tuning) const;
  // While plans are not allowed, the track has none, and its history stays short.
  void allow_plans(bool allowed);
  void install(std::unique_ptr<Slots> slots);
  void drop_plan();
  void disengage() {
    if (slots_ != nullptr) slots_->disengage();
  }

  // See planning/closure.h. Judging it reads half the history, so the answer is kept for a while.
  const Closure& closure() {
    if (history_.end() >= closure_due_) review_closure();
    return closure_;
  }
  // The blocks of a detour, and those placed around them, are gone two steps later.
  void note_detour() { best_fit_from_ = history_.end() + std::max(2 * closure_.step, kLeastCoverage); }
  bool follows_best_fit() const { return history_.end() >= best_fit_from_; }
  // How many of the last requests have needed no memory to be mapped.
  std::size_t requests_since_growth() const { return history_.end() - std::min(history_.end(), last_growth_); }
  Slots* slots() const { return slots_.get(); }
  // Whether the last round, or else the last few requests, went as planned.
  bool is_on_plan() const {
    return planner_.is_backing_or_following() || (slots_ != nullptr && slots_->is_on_streak());
  }
  const RangeSet* planned_addresses() const { return is_on_plan() ? &slots_->plan().addresses() : nullptr; }
  Planner& planner() { return planner_; }
  const Planner& planner() const { return planner_; }
  const History& history() const { return history_; }
  Heap& home() const { return home_; }
  bool is_joint() const { return is_joint_; }
  Counts counts() const { return {history_.total(), history_.total() - unplanned_}; }
  void check() const;

  const char* no_plan_reason = "too few requests of more than 1 MiB have been made to see a step repeat";
  Counts counts_when_planned;  // Stats::plan_share counts from here.
  bool is_packed = false;      // The plan was packed, and does not just keep the addresses that its step had.
  bool is_drafting = false;    // A thread is searching the history, without the lock.
  // A block has lain in a slot's way. It may be there to stay, and with it the blocks that it has displaced.
  bool has_blocked_slots = false;
  // Changes whenever the plan is dropped, so that a draft which was begun before is not installed.
  std::uint64_t generation = 0;

 private:
  void review_closure();

  std::unique_ptr<Slots> slots_;
  History history_;
  Planner planner_;
  Heap& home_;
  bool is_joint_;
  bool may_plan_ = true;
  bool has_late_frees_ = false;  // Some block has become pending since the last review.
  Closure closure_;
  Serial best_fit_from_{};
  Serial closure_due_{};
  Serial last_growth_{};
  std::uint64_t unplanned_ = 0;
};

}  // namespace warmalloc::internal
