// One sequence of large requests, and its plans.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "planning/history.h"
#include "planning/planner.h"
#include "strategy/planned/slots.h"

namespace warmalloc::internal {

// Each stream has a track of its own. While streams wait for each other, they all use one *joint* track instead.
class Track {
 public:
  struct Counts {
    std::uint64_t large = 0;
    std::uint64_t planned = 0;
  };

  // Plans are laid out in the addresses of `home`.
  Track(const Tuning& tuning, Heap& home, bool is_joint)
      : planner_(history_, tuning), home_(home), is_joint_(is_joint) {}

  // The fast path.
  Block* take_next(std::size_t size) {
    Block* block = slots_ != nullptr ? slots_->take_next(size) : nullptr;
    if (block == nullptr) return nullptr;
    block->track = this;
    block->serial = history_.note_request(size, block->address);
    return block;
  }

  // Returns whether the block had a slot, and so needs nothing more.
  bool put(Block* block) noexcept {
    history_.note_free(block->serial, block->size);
    if (block->slot == Block::kNoSlot) return false;
    slots_->put(block);
    return true;
  }

  // The plan's entry for the next request. It switches to the standby plan if only that knows the request.
  std::optional<std::uint32_t> locate(std::size_t size);
  // Enters a block that did not come by the fast path.
  void book(Block* block);
  // The block has been freed, but other streams may still use it.
  void note_pending(Block* block);
  void note_growth();
  void note_guest();

  // `previous` says what becomes of the plan in force.
  enum class Previous { standby, dropped };
  void install(std::unique_ptr<Slots> slots, Previous previous);
  void drop_plans();
  void disengage();

  Slots* slots() const { return slots_.get(); }
  // The addresses that others should keep out of. Null without a plan that is being followed.
  const RangeSet* kept_addresses() const { return planner_.is_following() ? &slots_->plan().addresses() : nullptr; }
  Planner& planner() { return planner_; }
  const Planner& planner() const { return planner_; }
  const History& history() const { return history_; }
  Heap& home() const { return home_; }
  bool is_joint() const { return is_joint_; }
  Counts counts() const { return {history_.total(), history_.total() - unplanned_}; }
  void check() const;

  const char* no_plan_reason = "too few requests of 1 MiB or more have been made to see a step repeat";
  bool shapes_change = false;  // No good plan is in force or in sight.
  Counts counts_when_planned;
  // Changes whenever the plans are dropped, so that a draft which was begun before is not installed.
  std::uint64_t generation = 0;

 private:
  std::unique_ptr<Slots> slots_;
  History history_;
  Planner planner_;
  // The plan before, while its memory is intact.
  std::unique_ptr<Slots> standby_;
  Heap& home_;
  bool is_joint_;
  std::uint64_t unplanned_ = 0;
};

}  // namespace warmalloc::internal
