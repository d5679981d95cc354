// When idle extents are moved rather than new ones created.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "memory/quota.h"
#include "planning/tuning.h"

namespace warmalloc::internal {

// Optional moves keep the peak of reserved memory down, at a cost in driver time. Two rules bound that cost.
//
// The *allowance* is in proportion to what expandable segments would have spent on growing. Once it is used up, the job
// grows as it would under them.
//
// *Slack* is memory that the job may hold beyond its live peak without moving any. After every few steps that have
// moved extents, the job gets more slack, twice as much more as the time before. So a job that keeps moving soon stops,
// and one that hardly moves stays tight. Slack never takes a job past what best fit has been seen to need.
class MoveBudget {
 public:
  explicit MoveBudget(const Tuning& tuning) : tuning_(tuning) {}

  // The heaps have come to this many cells for the first time.
  void earn(std::size_t cells);
  // The time that a plan saves refills the allowance, so that a long job can afford a new plan when its step changes.
  void note_planned(std::size_t requests);
  // Takes from the allowance the cost of moving these extents, or with `bytes_released`, of replacing them.
  void charge(std::size_t extents, std::size_t bytes_released);
  std::size_t affordable_extents() const;
  // Whether the moves that need no allowance have gone far beyond it.
  bool is_overdrawn() const { return -microseconds_ > most_microseconds_ / kOverdraftPart; }

  // Best fit, without detours, has reached so much further. The sum is what expandable segments would hold, up to
  // `most`.
  void note_best_fit_growth(std::size_t bytes, std::size_t most = SIZE_MAX) {
    best_fit_need_ += std::min(bytes, internal::excess(most, best_fit_need_));
  }
  // Whether the job has a *lead* over best fit: moves have saved so much that it can afford the scatter of detours, and
  // the allowance could pay for moving back.
  bool has_lead(const Quota& quota, std::size_t cell) const {
    return !has_given_up_ && internal::excess(best_fit_need_, quota.reserved().high_water()) >= tuning_.least_lead &&
           affordable_extents() * cell >= quota.held() / kMoveBackPart;
  }

  void note_pending(std::size_t bytes);
  // How much of a growth by `bytes` would set a peak beyond the job's slack. `awaits_pending` says that pending
  // blocks cannot be taken over, so that the job needs their memory too.
  std::size_t excess(const Quota& quota, std::size_t bytes, std::size_t live_peak, bool awaits_pending) const;
  // A request has moved extents, in a job that holds `held` bytes. `step` runs from that request to the same point of
  // the next step, in Context::allocations, so that each step is counted once.
  void note_moving_step(Range step, std::size_t held, std::size_t live_peak);
  // Lets the job grow to `bytes` without moves.
  void allow_growth_to(std::size_t bytes);

 private:
  const Tuning& tuning_;
  double microseconds_ = 0;       // What is left of the allowance.
  double most_microseconds_ = 0;  // All that growth has earned.
  std::size_t best_fit_need_ = 0;
  std::size_t pending_peak_ = 0;
  std::size_t may_hold_ = 0;  // The job may hold this much without moves.
  std::size_t next_slack_ = 0;
  std::size_t counted_until_ = 0;  // The end of the last moving step.
  std::size_t moving_steps_ = 0;   // Since the slack last grew.
  std::size_t live_peak_ = 0;      // When the slack last started over.
  bool has_given_up_ = false;  // The job has kept moving with all possible slack, so it may hold what best fit needs.
};

}  // namespace warmalloc::internal
