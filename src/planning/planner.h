// Decides when a job is searched for a step to plan.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "planning/step_finder.h"
#include "planning/tuning.h"
#include "support/counters.h"

namespace warmalloc::internal {

enum class PlanState : std::uint8_t {
  searching,  // There is no plan. The history is searched now and then.
  backing,    // The plan's first round, or the first after empty_cache, in which its memory is mapped.
  following,  // The last round went as planned.
  diverted,   // The last round did not. The plan stays, in case its step comes back, and the search goes on.
};

enum class PlanEvent : std::uint8_t { plan_made, round_kept, round_missed, memory_released, dropped };

constexpr PlanState transition(PlanState state, PlanEvent event) {
  using enum PlanState;
  switch (event) {
    case PlanEvent::plan_made: return backing;
    case PlanEvent::round_kept: return state == searching ? state : following;
    case PlanEvent::round_missed: return state == searching ? state : diverted;
    case PlanEvent::memory_released: return state == following ? backing : state;
    case PlanEvent::dropped: return searching;
  }
  return state;
}

// What a search has to find for a plan to be worth making.
struct StepCriteria {
  double least_repeats = 2;
  std::size_t recent = 0;        // The step has to explain much of these last requests, which had no good plan.
  std::size_t evidence = 0;      // How many requests have to repeat, if the step is to be packed.
  std::size_t least_period = 0;  // The plan in force is good enough for any shorter step.
  bool may_wait_for_trough = true;
  std::size_t marked_period = 0;  // The requests between the last two calls of mark_step, if there have been any.
};

// The step that the history ends with, if it meets the criteria.
std::optional<Step> choose_step(Snapshot history, const StepCriteria& criteria);

// Cuts a track's requests into rounds, judges each, and says when to search for a step. The planner sees only counts of
// requests; the track, which owns the plan, acts on what it says. A round is one pass through the plan, or while none
// is being followed, the requests from one search to the next.
class Planner {
 public:
  PlanState state() const { return state_; }
  bool is_backing_or_following() const { return state_ == PlanState::backing || state_ == PlanState::following; }

  // What has happened to requests.
  void note_unplanned() { ++round_.unplanned; }
  void note_growth() { round_.grew = true; }
  void note_release(Serial now);

  bool review_is_due(Serial now) const { return now >= round_.end; }
  // Judges the round that has ended, and begins the next. Returns criteria if the history should be searched.
  std::optional<StepCriteria> review(Serial now, std::size_t remembered);
  // The criteria for a search when the user says that warmup is over. `period` is that of the plan in force, or 0.
  StepCriteria review_when_told(Serial now, std::size_t period, const Tuning& tuning) const;

  // What a search has led to: a later search, a packing whether or not it was kept, or a plan.
  void wait_for_trough(Serial trough) { round_.end = trough; }
  void note_packing(const Step& step);
  void install(Serial now, std::size_t length);

  void drop(Serial now);

 private:
  struct Round {
    Serial begin{};
    Serial end{};
    std::size_t unplanned = 0;  // Requests that did not get a slot.
    bool grew = false;          // Some request needed the driver.
  };

  void begin_round(Serial now, std::size_t length);

  PlanState state_ = PlanState::searching;
  Round round_;
  std::size_t length_ = 0;  // Of the plan.
  Serial last_good_round_{};
  // How many requests have to repeat before the next packing. Each packing costs moves, so this doubles with each, and
  // falls again while a plan serves well.
  std::size_t evidence_ = 0;
};

}  // namespace warmalloc::internal
