// Decides when a stream gets a plan, a new one, or none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "placement/history.h"
#include "placement/step_finder.h"
#include "strategy/planned/plan.h"

namespace warmalloc::internal {

class Planner {
 public:
  enum class Outcome { unchanged, planned };

  Planner(Context& context, Arena& owner, PagedHeap& heap, const History& history)
      : context_(context), owner_(owner), heap_(heap), history_(history) {}

  Plan* plan() const { return plan_.get(); }

  // A request did not get a slot, though it is not one that the plan leaves out.
  void note_miss() { ++misses_; }
  // A request needed pages to be mapped.
  void note_growth() { last_growth_ = history_.end() + 1; }

  // Pages have been released on purpose, so it is no fault of the plan that the next round maps them again.
  void note_release() { moving_in_from_ = history_.end(); }

  bool review_is_due() const { return history_.end() >= next_review_; }
  // Looks for a step if there is no plan, or if the plan has been failing.
  Outcome review();
  // The user says that the job has settled, so less evidence will do.
  Outcome freeze();
  void drop_plan();

  // Whether this is the plan's first round, in which its pages arrive.
  bool is_moving_in() const { return plan_ != nullptr && history_.end() < moving_in_from_ + plan_->length(); }
  // The bytes of blocks that would have a slot, had they not been allocated before the plan was made.
  std::size_t straggler_bytes() const;
  const char* no_plan_reason() const { return no_plan_reason_; }

 private:
  Outcome review_plan();
  std::optional<Step> find_lasting_step() const;
  Outcome adopt(const Step& step);
  std::optional<Address> find_addresses(std::size_t size);

  Context& context_;
  Arena& owner_;
  PagedHeap& heap_;
  const History& history_;
  std::unique_ptr<Plan> plan_;

  // Serial numbers of requests.
  std::uint64_t next_review_ = 0;
  std::uint64_t last_review_ = 0;
  std::uint64_t last_growth_ = 0;  // Plus one.
  std::uint64_t unplanned_since_ = 0;
  std::uint64_t moving_in_from_ = 0;
  std::uint64_t next_replan_ = 0;
  std::vector<std::uint64_t> stragglers_;

  std::size_t misses_ = 0;  // Since the last review.
  std::size_t last_period_ = 0;
  double trouble_ = 0;
  std::size_t patience_ = 1;  // In rounds; doubles while new plans do not help.
  const char* no_plan_reason_ = "too few requests of 1 MiB or more have been made to see a step repeat";
};

}  // namespace warmalloc::internal
