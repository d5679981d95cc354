#include "strategy/planned/planner.h"

#include <algorithm>
#include <utility>

#include "strategy/planned/draft.h"
#include "support/format.h"

namespace warmalloc::internal {
namespace {

// Fewer repeating requests than this are no evidence.
constexpr std::size_t kMinCoverage = 64;
// Trouble is a count of bad rounds that fades with each round. Three in a row pass the limit; an evaluation pass now
// and then does not.
constexpr double kFading = 0.75;
constexpr double kTroubleLimit = 2;

}  // namespace

Planner::Outcome Planner::review() {
  if (plan_ != nullptr) return review_plan();
  // A search reads the whole history, so searches get rarer the longer they fail.
  const std::size_t waited = std::min<std::size_t>(history_.end() - unplanned_since_, History::kMaxCapacity);
  next_review_ = history_.end() + std::max(kMinCoverage / 2, waited / 4);
  if (history_.size() < kMinCoverage) return Outcome::unchanged;
  no_plan_reason_ = "no sequence of requests has repeated for long enough; shapes may change from step to step";
  const std::optional<Step> step = find_lasting_step();
  return step ? adopt(*step) : Outcome::unchanged;
}

Planner::Outcome Planner::review_plan() {
  const std::uint64_t since = std::exchange(last_review_, history_.end());
  const std::size_t requests = history_.end() - since;
  const std::size_t misses = std::exchange(misses_, 0);
  const std::size_t round = std::max(plan_->length(), kMinCoverage);
  next_review_ = history_.end() + round;
  const bool grew = last_growth_ > std::max(since, moving_in_from_ + plan_->length());
  const bool bad = grew || misses > requests / 32;
  trouble_ = trouble_ * kFading + (bad ? 1 : 0);
  if (trouble_ == 0 || (!bad && trouble_ < 0.1)) {
    unplanned_since_ = history_.end();
    patience_ = 1;
  }
  const bool failing = trouble_ > kTroubleLimit;
  if (!(failing || grew) || history_.end() < next_replan_) return Outcome::unchanged;

  // A plan that calls the driver only now and then may be for a micro-batch, and a longer step would include the rest.
  const std::optional<Step> step = find_lasting_step();
  if (step && (failing || step->period > 2 * plan_->period())) {
    next_replan_ = history_.end() + (patience_ *= 2) * step->period;
    if (adopt(*step) == Outcome::planned) return Outcome::planned;
  }
  if (failing && misses > requests / 2) {
    drop_plan();
    no_plan_reason_ = "the requests stopped following the plan, and no new step has repeated yet";
  }
  return Outcome::unchanged;
}

Planner::Outcome Planner::freeze() {
  // Half of a second repeat will do: the first steps often differ, as when gradient buckets are rebuilt.
  const std::size_t recent = std::min<std::size_t>(history_.size(), history_.end() - unplanned_since_);
  const std::optional<Step> step = find_step(history_, 1.5, std::max<std::size_t>(2, recent / 5));
  next_review_ = std::min(next_review_, history_.end() + std::max(kMinCoverage, history_.size() / 4));
  if (!step || (plan_ != nullptr && step->period <= plan_->period() && trouble_ < 1)) return Outcome::unchanged;
  return adopt(*step);
}

// Identical layers, or two batches of one shape by chance, repeat too. A step explains much of what has happened
// without a plan, or else has gone on for long.
std::optional<Step> Planner::find_lasting_step() const {
  constexpr std::size_t kLongCoverage = 4096;
  constexpr std::size_t kManyRepeats = 4;
  const std::size_t much = std::min<std::size_t>(history_.size(), history_.end() - unplanned_since_) / 3;
  std::optional<Step> step =
      find_step(history_, 2, std::clamp(std::max(much, last_period_), kMinCoverage, kLongCoverage));
  if (step && step->coverage < much && step->coverage < kManyRepeats * step->period) return std::nullopt;
  return step;
}

Planner::Outcome Planner::adopt(const Step& step) {
  const std::size_t alignment = context_.options.alignment;
  const bool fits_as_it_is = last_growth_ + step.period <= history_.end();
  std::optional<Draft> draft;
  if (fits_as_it_is || !context_.options.page_moves) draft = draft_as_seen(history_, step, alignment);
  const bool packed = !draft && context_.options.page_moves;
  if (packed) draft = draft_packed(history_, step, alignment, [&](std::size_t size) { return find_addresses(size); });
  if (!draft) {
    no_plan_reason_ = packed ? "there are no addresses left for a plan"
                             : "the step repeats, but packing it needs page moves, which are turned off";
    return Outcome::unchanged;
  }

  auto plan = std::make_unique<Plan>(context_, owner_, heap_, std::move(draft->entries), step.period, draft->next);
  drop_plan();
  plan_ = std::move(plan);
  last_period_ = step.period;
  moving_in_from_ = last_review_ = history_.end();
  next_review_ = moving_in_from_ + std::max(plan_->length(), kMinCoverage);
  for (std::size_t age = 1; packed && age <= std::min(plan_->length(), history_.size()); ++age) {
    const bool has_slot = step.lifetimes[(step.period - age % step.period) % step.period] != 0;
    if (has_slot && history_[moving_in_from_ - age].lifetime == 0) stragglers_.push_back(moving_in_from_ - age);
  }
  const PlanInfo info = plan_->describe();
  context_.log.write(LogLevel::info, "device %d: planned a step of %d requests (%s, %d slots) in %s at %d",
                     context_.ledger.info().ordinal, step.period, packed ? "packed" : "as it ran", info.slots.size(),
                     format_bytes(info.size), moving_in_from_);
  return Outcome::planned;
}

std::optional<Address> Planner::find_addresses(std::size_t size) {
  if (plan_ != nullptr) plan_->disengage();
  if (const auto address = heap_.vacant_addresses(size)) return address;
  return heap_.add_range(size, size) ? heap_.vacant_addresses(size) : std::nullopt;
}

void Planner::drop_plan() {
  if (plan_ == nullptr) return;
  plan_->dissolve();
  plan_.reset();
  stragglers_.clear();
  misses_ = 0;
  trouble_ = 0;
  next_review_ = history_.end();
}

std::size_t Planner::straggler_bytes() const {
  std::size_t bytes = 0;
  for (const std::uint64_t serial : stragglers_) {
    if (serial >= history_.begin() && history_[serial].lifetime == 0) bytes += history_[serial].size;
  }
  return bytes;
}

}  // namespace warmalloc::internal
