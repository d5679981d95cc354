#include "planning/planner.h"

#include <algorithm>

namespace warmalloc::internal {

// Identical layers, or two batches of one shape by chance, repeat too. So a step has to explain much of what has
// happened without a plan, or else to have repeated many times.
std::optional<Step> choose_step(Snapshot history, const StepCriteria& criteria) {
  const std::size_t much = std::min(criteria.recent, history.size()) / kExplainedPart;
  const std::size_t least = criteria.least_repeats < 2 ? 2 : kLeastCoverage;
  std::optional<Step> step =
      find_step(history, criteria.least_repeats, std::clamp(much, least, kAmpleCoverage), criteria.marked_period);
  if (!step || step->period < criteria.least_period) return std::nullopt;
  return step->coverage >= much || step->coverage >= kManyRepeats * step->period ? step : std::nullopt;
}

void Planner::begin_round(Serial now, std::size_t length) {
  round_ = {.begin = now, .end = now + std::max(length, kLeastCoverage / 2)};
}

void Planner::note_release(Serial now) {
  state_ = transition(state_, PlanEvent::memory_released);
  if (state_ == PlanState::backing) begin_round(now, length_);
}

std::optional<StepCriteria> Planner::review(Serial now, std::size_t remembered) {
  const std::size_t requests = now - round_.begin;
  const bool is_good = round_.unplanned <= requests / kBadRoundPart && (!round_.grew || state_ == PlanState::backing);
  state_ = transition(state_, is_good ? PlanEvent::round_kept : PlanEvent::round_missed);
  if (state_ == PlanState::following) {
    last_good_round_ = now;
    evidence_ = excess(evidence_, requests / kManyRepeats);
    begin_round(now, length_);
    return std::nullopt;
  }
  // A search reads the whole history, so searches get rarer the longer that is, and the longer there is no good plan.
  const std::size_t recent = std::min(now - last_good_round_, remembered);
  begin_round(now, std::max({length_, recent / kSearchIntervalPart, remembered / kMostReadsPerRequest}));
  if (remembered < kLeastCoverage) return std::nullopt;
  return StepCriteria{.recent = recent, .evidence = evidence_};
}

StepCriteria Planner::review_when_told(Serial now, std::size_t period, const Tuning& tuning) const {
  return {.least_repeats = tuning.repeats_when_told,
          .recent = now - last_good_round_,
          .least_period = is_backing_or_following() ? period + 1 : 0,
          .may_wait_for_trough = false};
}

void Planner::note_packing(const Step& step) { evidence_ = std::min(2 * step.coverage, History::kMaxCapacity / 2); }

void Planner::install(Serial now, std::size_t length) {
  state_ = transition(state_, PlanEvent::plan_made);
  length_ = length;
  begin_round(now, length);
}

void Planner::drop(Serial now) {
  state_ = transition(state_, PlanEvent::dropped);
  length_ = 0;
  begin_round(now, 0);
}

}  // namespace warmalloc::internal
