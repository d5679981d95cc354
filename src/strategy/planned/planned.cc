#include "strategy/planned/planned.h"

#include <utility>

#include "strategy/planned/planned_arena.h"

namespace warmalloc::internal {
namespace {

class PlannedPolicy final : public Policy {
 public:
  explicit PlannedPolicy(Context& context) : context_(context), shared_(context) {}

  Strategy strategy() const override { return Strategy::planned; }

  std::unique_ptr<Arena> open_arena(std::shared_ptr<StreamClock> clock) override {
    return std::make_unique<PlannedArena>(context_, std::move(clock), shared_);
  }

  void warmup_set(bool on) override {
    shared_.held_in_warmup = on;
    // Frameworks may say so after every step.
    if (std::exchange(shared_.frozen_by_user, !on) && !on) return;
    Budget& budget = shared_.supply.budget();
    if (on) budget.start_over();
    budget.set_settled(!on);
    for (PlannedArena* arena : shared_.arenas) {
      if (on) {
        arena->drop_plan();
      } else {
        arena->freeze();
      }
    }
    if (!on && plans().empty()) budget.expect_changing_shapes();
  }

  void report(Stats& stats) const override {
    stats.large_requests = shared_.past_large_requests;
    stats.planned_requests = shared_.past_planned_requests;
    stats.pages_moved = shared_.supply.pages_moved();
    stats.plans_made = shared_.plans_made;

    PlannedArena::Counts since_planned;
    const PlannedArena* busiest = shared_.arenas.front();
    for (const PlannedArena* arena : shared_.arenas) {
      const PlannedArena::Counts counts = arena->counts();
      stats.address_space += arena->address_space();
      stats.large_requests += counts.large;
      stats.planned_requests += counts.planned;
      if (counts.large > busiest->counts().large) busiest = arena;
      if (arena->planner().is_following_plan()) stats.phase = Phase::planned;
      since_planned.large += counts.large - arena->counts_when_planned().large;
      since_planned.planned += counts.planned - arena->counts_when_planned().planned;
    }
    if (since_planned.large > 0) {
      stats.plan_share = static_cast<double>(since_planned.planned) / static_cast<double>(since_planned.large);
    }
    if (busiest->planner().is_following_plan()) return;
    stats.no_plan_reason = shared_.held_in_warmup ? "set_warmup(true) holds planning off until set_warmup(false)"
                                                  : busiest->planner().no_plan_reason();
  }

  std::vector<PlanInfo> plans() const override {
    std::vector<PlanInfo> plans;
    for (const PlannedArena* arena : shared_.arenas) {
      if (const Plan* plan = arena->planner().plan()) plans.push_back(plan->describe());
    }
    return plans;
  }

 private:
  Context& context_;
  PlannedShared shared_;
};

}  // namespace

std::unique_ptr<Policy> make_planned_policy(Context& context) { return std::make_unique<PlannedPolicy>(context); }

}  // namespace warmalloc::internal
