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
constexpr double kTroubleForgotten = 0.1;
constexpr int kRoundsInTheWay = 4;

}  // namespace

std::optional<std::uint32_t> Planner::locate(std::size_t size) {
  if (plan_ == nullptr) return std::nullopt;
  if (const auto index = plan_->locate(size, history_.live())) return index;
  // Switching visits every slot, so it must not happen at every other request.
  const bool may_switch = standby_ != nullptr && history_.end() - installed_at_ > plan_->length() / 4;
  if (!may_switch || !standby_->recognises(size, history_.live())) return std::nullopt;
  install(std::move(standby_));
  return plan_->locate(size, history_.live());
}

// A search reads the whole history, so searches get rarer the longer that is, and the longer there is no good plan.
std::size_t Planner::search_interval() const {
  constexpr std::size_t kMostReadsPerRequest = 32;
  const std::size_t unplanned = std::min<std::size_t>(history_.end() - unplanned_since_, History::kMaxCapacity);
  return std::max({kMinCoverage / 2, unplanned / 4, history_.size() / kMostReadsPerRequest});
}

Planner::Outcome Planner::review() {
  if (plan_ != nullptr) return review_plan();
  next_review_ = history_.end() + search_interval();
  if (history_.size() < kMinCoverage) return Outcome::unchanged;
  no_plan_reason_ = "no sequence of requests has repeated for long enough; shapes may change from step to step";
  const std::optional<Step> step = find_lasting_step();
  return step ? adopt(*step) : Outcome::unchanged;
}

// Judges the round that has just ended.
Planner::Outcome Planner::review_plan() {
  const std::uint64_t since = std::exchange(last_review_, history_.end());
  const std::size_t requests = history_.end() - since;
  const std::size_t misses = std::exchange(misses_, 0);
  next_review_ = history_.end() + std::max(plan_->length(), kMinCoverage);
  const bool grew = last_growth_ > std::max(since, moving_in_from_ + plan_->length());
  const bool bad = grew || misses > requests / 32;
  const bool useless = misses > requests / 2;
  trouble_ = trouble_ * kFading + (bad ? 1 : 0);
  if (trouble_ < kTroubleForgotten) unplanned_since_ = history_.end();
  const bool failing = trouble_ > kTroubleLimit;
  dormant_ = failing && useless;
  rounds_in_the_way_ = useless ? rounds_in_the_way_ + (grew ? 1 : 0) : 0;

  if ((failing || grew) && history_.end() >= next_search_) {
    next_search_ = history_.end() + search_interval();
    // A plan that calls the driver now and then may be for a micro-batch, and a longer step would take in the rest.
    const std::optional<Step> step = find_lasting_step();
    if (step && (failing || step->period > 2 * plan_->period()) && adopt(*step) == Outcome::planned) {
      return Outcome::planned;
    }
  }
  if (!dormant_) return Outcome::unchanged;
  no_plan_reason_ = "the requests have stopped following the plan, and no new step has repeated yet";
  // Its step may come back, as the longest of padded batches does, so a plan is dropped only once it is in the way.
  if (rounds_in_the_way_ >= kRoundsInTheWay) drop_plans();
  return frozen_ ? Outcome::shapes_change : Outcome::unchanged;
}

Planner::Outcome Planner::freeze() {
  frozen_ = true;
  // Half of a second repeat will do: the first steps often differ, as when gradient buckets are rebuilt.
  const std::size_t recent = std::min<std::size_t>(history_.size(), history_.end() - unplanned_since_);
  const std::optional<Step> step = find_step(history_, 1.5, std::max<std::size_t>(2, recent / 5));
  next_review_ = std::min(next_review_, history_.end() + std::max(kMinCoverage, history_.size() / 4));
  if (!step || !step->reaches_peak) return Outcome::unchanged;
  // A plan that has held through the whole of this step needs no replacing.
  const bool has_held =
      plan_ != nullptr && trouble_ < 1 &&
      (step->period <= plan_->period() || (trouble_ == 0 && history_.end() - installed_at_ >= 2 * step->period));
  if (has_held) return Outcome::unchanged;
  return adopt(*step);
}

// Identical layers, or two batches of one shape by chance, repeat too. A step explains much of what has happened
// without a plan, or else has gone on for long.
std::optional<Step> Planner::find_lasting_step() const {
  constexpr std::size_t kLongCoverage = 4096;
  constexpr std::size_t kManyRepeats = 4;
  const std::size_t much = std::min<std::size_t>(history_.size(), history_.end() - unplanned_since_) / 3;
  std::optional<Step> step =
      find_step(history_, 2, std::clamp(std::max(much, last_step_.period), kMinCoverage, kLongCoverage));
  if (!step) return std::nullopt;
  const std::size_t repeats = step->coverage / step->period;
  if (step->coverage < much && repeats < kManyRepeats) return std::nullopt;
  const std::size_t longer_than_a_step = last_step_.period != 0 ? kManyRepeats * last_step_.period : kLongCoverage;
  if (!step->reaches_peak && step->coverage < longer_than_a_step) return std::nullopt;
  // Irregular blocks take memory beside the plan's, and may turn out to be regular over a longer period.
  if (step->irregular() > 0 && repeats < (frozen_ ? kManyRepeats : 4 * kManyRepeats)) return std::nullopt;
  // A step that has been planned before, and failed, has to show more this time.
  const std::size_t more = std::min(2 * last_step_.coverage, History::kMaxCapacity / 2);
  return step->period == last_step_.period && step->coverage < more ? std::nullopt : step;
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

  const bool keep_previous = !packed && plan_ != nullptr && dormant_;
  install(std::make_unique<Plan>(context_, owner_, heap_, std::move(draft->entries), step.period, draft->next));
  if (!keep_previous) standby_.reset();
  last_step_ = {step.period, step.coverage};
  moving_in_from_ = history_.end();
  for (std::size_t age = 1; packed && age <= std::min(plan_->length(), history_.size()); ++age) {
    const bool has_slot = step.lifetimes[(step.period - age % step.period) % step.period] != 0;
    if (has_slot && history_[moving_in_from_ - age].lifetime == 0) stragglers_.push_back(moving_in_from_ - age);
  }
  const PlanInfo info = plan_->describe();
  context_.log.write(LogLevel::info, "device %d: planned a step of %d requests (%s, %d slots) in %s",
                     context_.ledger.info().ordinal, step.period, packed ? "packed" : "as it ran", info.slots.size(),
                     format_bytes(info.size));
  return Outcome::planned;
}

std::optional<Address> Planner::find_addresses(std::size_t size) {
  if (plan_ != nullptr) plan_->disengage();
  if (const auto address = heap_.vacant_addresses(size)) return address;
  return heap_.add_range(size, size) ? heap_.vacant_addresses(size) : std::nullopt;
}

// The plan in force becomes the standby.
void Planner::install(std::unique_ptr<Plan> plan) {
  if (plan_ != nullptr) plan_->dissolve();
  standby_ = std::exchange(plan_, std::move(plan));
  installed_at_ = last_review_ = history_.end();
  next_review_ = history_.end() + (plan_ != nullptr ? std::max(plan_->length(), kMinCoverage) : 0);
  stragglers_.clear();
  doubted_until_ = 0;
  misses_ = 0;
  trouble_ = 0;
  dormant_ = false;
  rounds_in_the_way_ = 0;
}

void Planner::drop_plans() {
  install(nullptr);
  standby_.reset();
}

std::size_t Planner::straggler_bytes() const {
  std::size_t bytes = 0;
  for (const std::uint64_t serial : stragglers_) {
    if (serial >= history_.begin() && history_[serial].lifetime == 0) bytes += history_[serial].size;
  }
  return bytes;
}

}  // namespace warmalloc::internal
