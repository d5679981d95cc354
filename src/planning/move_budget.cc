#include "planning/move_budget.h"

#include <algorithm>

#include "warmalloc/prices.h"

namespace warmalloc::internal {
namespace {

constexpr double kMoveMicroseconds =
    kPrices.unmap.microseconds(0) + kPrices.map.microseconds(0) + kPrices.grant_access.microseconds(0);

}  // namespace

void MoveBudget::earn(std::size_t cells) {
  const double earned = static_cast<double>(cells * tuning_.moves_per_cell) * kMoveMicroseconds;
  microseconds_ += earned;
  most_microseconds_ += earned;
}

void MoveBudget::note_planned(std::size_t requests) {
  const double saved = static_cast<double>(requests) / kPlannedRequestsPerMove * kMoveMicroseconds;
  microseconds_ = std::min(most_microseconds_, microseconds_ + saved);
}

void MoveBudget::charge(std::size_t extents, std::size_t bytes_released) {
  microseconds_ -= static_cast<double>(extents) * kMoveMicroseconds + kPrices.release.microseconds(bytes_released, 0);
}

std::size_t MoveBudget::affordable_extents() const {
  return static_cast<std::size_t>(std::max(0.0, microseconds_) / kMoveMicroseconds);
}

void MoveBudget::note_pending(std::size_t bytes) { pending_peak_ = std::max(pending_peak_, bytes); }

std::size_t MoveBudget::excess(const Quota& quota, std::size_t bytes, std::size_t live_peak,
                               bool awaits_pending) const {
  const std::size_t need = live_peak + (awaits_pending ? tuning_.slack_for_pending * pending_peak_ : 0);
  const std::size_t most =
      std::max({quota.reserved().high_water(), has_given_up_ ? best_fit_need_ : may_hold_, need + tuning_.least_slack});
  return std::min(bytes, internal::excess(quota.held() + bytes, most));
}

void MoveBudget::note_moving_step(Range step, std::size_t held, std::size_t live_peak) {
  if (step.begin < counted_until_) return;
  counted_until_ = step.end;
  // A job that is still growing has to move, which says nothing of how it will go on.
  if (live_peak > live_peak_ + live_peak_ / kRegrowthPart) {
    live_peak_ = live_peak;
    next_slack_ = std::max(tuning_.least_slack, live_peak / kFirstSlackPart);
    moving_steps_ = 0;
    has_given_up_ = false;
  }
  // Moves that have saved next to nothing so far are not worth another step.
  const bool has_saved = internal::excess(best_fit_need_, held) >= tuning_.least_lead;
  if (++moving_steps_ < tuning_.moving_steps_per_slack && has_saved) return;
  moving_steps_ = 0;
  // A job that holds much beside its live memory already, as with several streams, would not notice a little more.
  next_slack_ = std::max(next_slack_, internal::excess(held, live_peak) / 2);
  has_given_up_ = may_hold_ >= best_fit_need_;
  allow_growth_to(held + next_slack_);
  next_slack_ = std::min(2 * next_slack_, live_peak);
}

void MoveBudget::allow_growth_to(std::size_t bytes) {
  may_hold_ = std::max(may_hold_, std::min(bytes, best_fit_need_));
}

}  // namespace warmalloc::internal
