#include "planning/planner.h"

#include <algorithm>
#include <utility>

namespace warmalloc::internal {
namespace {

// Identical layers, or two batches of one shape by chance, repeat too. A step explains much of what has happened
// without a plan, or else has gone on for long.
std::optional<Step> find_lasting_step(Snapshot history, const Brief& brief) {
  const std::size_t much = brief.recent / kExplainedPart;
  std::optional<Step> step =
      find_step(history, 2, std::clamp(std::max(much, brief.last_period), kLeastCoverage, kAmpleCoverage));
  if (!step) return std::nullopt;
  const std::size_t repeats = step->coverage / step->period;
  if (step->coverage < much && repeats < kManyRepeats) return std::nullopt;
  // Irregular blocks take memory beside the plan's, and may turn out to be regular over a longer period.
  if (step->irregular() > 0 && repeats < (brief.is_steady ? kManyRepeats : kManyRepeats * kManyRepeats))
    return std::nullopt;
  // A step that has been planned before, and failed, has to show more this time.
  const std::size_t more = std::min(2 * brief.last_coverage, History::kMaxCapacity / 2);
  return step->period == brief.last_period && step->coverage < more ? std::nullopt : step;
}

}  // namespace

std::optional<Step> choose_step(Snapshot history, const Brief& brief, const Tuning& tuning) {
  std::optional<Step> step;
  if (brief.just_told) {
    step =
        find_step(history, tuning.repeats_when_told, std::max<std::size_t>(2, brief.recent / kExplainedPartWhenTold));
  } else {
    step = find_lasting_step(history, brief);
  }
  return step && step->period >= brief.least_period ? step : std::nullopt;
}

void Planner::note_miss() {
  ++misses_;
  doubted_until_ = history_.end() + length_;
}

// Memory has been released on purpose, so the next round has to map it again.
void Planner::note_release() {
  backed_at_ = history_.end() + length_;
  apply(PlanEvent::memory_released);
}

// A search reads the whole history, so searches get rarer the longer that is, and the longer there is no good plan.
std::size_t Planner::search_interval() const {
  const std::size_t unplanned = std::min(history_.end() - unplanned_since_, History::kMaxCapacity);
  return std::max({kLeastCoverage / 2, unplanned / kSearchIntervalPart, history_.size() / kMostReadsPerRequest});
}

std::optional<Brief> Planner::review(bool is_steady) {
  if (awaits_trough_) return begin_draft(is_steady);
  if (!has_plan()) {
    next_review_ = history_.end() + search_interval();
    return history_.size() >= kLeastCoverage ? std::optional(begin_draft(is_steady)) : std::nullopt;
  }
  const bool grew = judge_round();
  // Its step may come back, as the longest of padded batches does, so a plan is dropped only once it is in the way.
  if (state_ == PlanState::diverted && rounds_in_the_way_ >= kManyRepeats) {
    drop();
    return std::nullopt;
  }
  if (!(is_failing() || grew) || history_.end() < next_search_) return std::nullopt;
  next_search_ = history_.end() + search_interval();
  return begin_draft(is_steady);
}

// Returns whether the round needed memory to be mapped.
bool Planner::judge_round() {
  const Serial since = std::exchange(last_review_, history_.end());
  const std::size_t requests = history_.end() - since;
  const std::size_t misses = std::exchange(misses_, 0);
  next_review_ = history_.end() + std::max(length_, kLeastCoverage);
  const bool grew = last_growth_ > std::max(since, backed_at_);
  trouble_ = trouble_ * kTroubleFading + (grew || misses > requests / kBadRoundPart ? 1 : 0);
  if (trouble_ < kTroubleForgotten) unplanned_since_ = history_.end();
  mostly_missed_ = misses > requests / 2;
  rounds_in_the_way_ = mostly_missed_ ? rounds_in_the_way_ + (grew ? 1 : 0) : 0;
  if (is_useless()) {
    apply(PlanEvent::round_missed);
  } else if (history_.end() >= backed_at_) {
    apply(PlanEvent::round_kept);
  }
  return grew;
}

std::optional<Brief> Planner::review_now() {
  if (state_ == PlanState::drafting) return std::nullopt;
  Brief brief = begin_draft(true);
  brief.just_told = true;
  brief.may_wait_for_trough = false;
  // A plan that has held through the whole of a step needs no replacing.
  const std::size_t held_for = trouble_ == 0 ? (history_.end() - installed_at_) / 2 : 0;
  brief.least_period = has_plan() && trouble_ < 1 ? std::max(period_, held_for) + 1 : 0;
  return brief;
}

Brief Planner::begin_draft(bool is_steady) {
  apply(PlanEvent::draft_begun);
  next_review_ = Serial::never;
  const Serial now = history_.end();
  const std::size_t quiet = now - std::min(now, last_growth_);
  // A plan that grows now and then may be for a micro-batch, and a longer step would take in the rest.
  return {.is_steady = is_steady,
          .recent = std::min(history_.size(), now - unplanned_since_),
          .least_period = has_plan() && !is_failing() ? 2 * period_ + 1 : 0,
          .quiet = quiet,
          .undisturbed = now - last_loss_,
          .may_wait_for_trough = tuning_.pack_at_trough && !std::exchange(awaits_trough_, false),
          .last_period = last_period_,
          .last_coverage = awaits_quiet_ && quiet >= last_period_ ? 0 : last_coverage_};
}

void Planner::end_draft(std::size_t requests) {
  if (has_plan()) {
    apply(is_useless() ? PlanEvent::round_missed : PlanEvent::round_kept);
  } else {
    apply(PlanEvent::dropped);
  }
  awaits_trough_ = requests != 0;
  const Serial usual =
      has_plan() ? last_review_ + std::max(length_, kLeastCoverage) : history_.end() + search_interval();
  next_review_ = awaits_trough_ ? history_.end() + requests : usual;
}

void Planner::note_step(const Step& step) {
  last_period_ = step.period;
  last_coverage_ = step.coverage;
  awaits_quiet_ = false;
}

void Planner::note_bad_packing(const Step& step, const Brief& brief) {
  note_step(step);
  awaits_quiet_ = brief.quiet < step.period;
}

void Planner::install(std::size_t period, std::size_t length) {
  drop();
  apply(PlanEvent::plan_made);
  period_ = period;
  length_ = length;
  backed_at_ = history_.end() + length;
  next_review_ = history_.end() + std::max(length, kLeastCoverage);
}

void Planner::drop() {
  apply(PlanEvent::dropped);
  period_ = length_ = 0;
  installed_at_ = last_review_ = next_review_ = history_.end();
  doubted_until_ = {};
  misses_ = rounds_in_the_way_ = 0;
  trouble_ = 0;
  mostly_missed_ = awaits_trough_ = false;
}

}  // namespace warmalloc::internal
