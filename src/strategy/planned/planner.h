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
  enum class Outcome { unchanged, planned, shapes_change };

  Planner(Context& context, Arena& owner, PagedHeap& heap, const History& history)
      : context_(context), owner_(owner), heap_(heap), history_(history) {}

  Plan* plan() const { return plan_.get(); }

  // False while the plan is only kept in case its step comes back.
  bool is_following_plan() const { return plan_ != nullptr && !dormant_; }
  // The plan's entry for the next request. It switches to the standby plan if only that knows the request.
  std::optional<std::uint32_t> locate(std::size_t size);

  // A request did not get a slot, though it is not one that the plan leaves out.
  void note_miss() {
    ++misses_;
    doubted_until_ = history_.end() + plan_->length();
  }
  // A request needed pages to be mapped.
  void note_growth() { last_growth_ = history_.end() + 1; }

  // Pages have been released on purpose, so it is no fault of the plan that the next round maps them again.
  void note_release() { moving_in_from_ = history_.end(); }

  bool review_is_due() const { return history_.end() >= next_review_; }
  // Looks for a step if there is no plan, or if the plan has been failing.
  Outcome review();
  // The user says that the job has settled, so less evidence will do.
  Outcome freeze();
  void drop_plans();

  // Whether this is the plan's first round, in which its pages arrive.
  bool is_moving_in() const { return plan_ != nullptr && history_.end() < moving_in_from_ + plan_->length(); }
  // Whether a request has missed the plan within the last round.
  bool is_in_doubt() const { return history_.end() < doubted_until_; }
  // The bytes of blocks that would have a slot, had they not been allocated before the plan was made.
  std::size_t straggler_bytes() const;
  const char* no_plan_reason() const { return no_plan_reason_; }

 private:
  Outcome review_plan();
  void install(std::unique_ptr<Plan> plan);
  std::size_t search_interval() const;
  std::optional<Step> find_lasting_step() const;
  Outcome adopt(const Step& step);
  std::optional<Address> find_addresses(std::size_t size);

  Context& context_;
  Arena& owner_;
  PagedHeap& heap_;
  const History& history_;
  std::unique_ptr<Plan> plan_;
  // The plan before, while its memory is intact: training's during a long evaluation, and then the other way round.
  std::unique_ptr<Plan> standby_;

  // Serial numbers of requests.
  std::uint64_t next_review_ = 0;
  std::uint64_t last_review_ = 0;
  std::uint64_t last_growth_ = 0;  // Plus one.
  std::uint64_t unplanned_since_ = 0;
  std::uint64_t moving_in_from_ = 0;
  std::uint64_t next_search_ = 0;
  std::uint64_t installed_at_ = 0;
  std::uint64_t doubted_until_ = 0;
  std::vector<std::uint64_t> stragglers_;

  std::size_t misses_ = 0;  // Since the last review.
  struct {
    std::size_t period = 0;
    std::size_t coverage = 0;
  } last_step_;
  bool frozen_ = false;
  double trouble_ = 0;
  bool dormant_ = false;
  int rounds_in_the_way_ = 0;  // Since the last good round, those that it was no use in and that needed pages.
  const char* no_plan_reason_ = "too few requests of 1 MiB or more have been made to see a step repeat";
};

}  // namespace warmalloc::internal
