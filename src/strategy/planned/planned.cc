#include "strategy/planned/planned.h"

#include <algorithm>
#include <utility>

#include "strategy/planned/drafting.h"
#include "strategy/planned/planned_arena.h"

namespace warmalloc::internal {

void Shared::set_sharing(bool on) {
  if (std::exchange(is_sharing, on) == on) return;
  for_each_track([](Track& track) { track.drop_plans(); });
  budget.forget_need();
}

bool Shared::is_steady() {
  const bool has_held = peak.has_held(context.allocated.high_water(), context.allocations);
  if (has_held) context.apply(JobEvent::peak_held);
  return context.job == JobState::told || (has_held && context.job != JobState::held);
}

RangeSet Shared::kept_addresses(const Track& except) const {
  RangeSet kept;
  std::size_t visited = 0;
  for (PlannedArena* arena : arenas) {
    if (++visited > kMostDonors) break;
    const RangeSet* addresses = arena->track().kept_addresses();
    if (addresses != nullptr && &arena->track() != &except && !arena->is_resting()) kept.add(*addresses);
  }
  return kept;
}

namespace {

class PlannedPolicy final : public Policy {
 public:
  explicit PlannedPolicy(Context& context) : context_(context), shared_(context) {}

  Strategy strategy() const override { return Strategy::planned; }

  std::unique_ptr<Arena> open_arena(std::shared_ptr<Timeline> timeline) override {
    auto arena = std::make_unique<PlannedArena>(shared_, std::move(timeline));
    if (shared_.joint == nullptr) {
      shared_.joint = std::make_unique<Track>(context_.tuning, arena->large(), true);
      shared_.tracks.push_back(shared_.joint.get());
    }
    return arena;
  }

  std::vector<std::unique_ptr<Work>> warmup_set(JobState before) override {
    std::vector<std::unique_ptr<Work>> drafts;
    // Frameworks may say so after every step.
    if (context_.job == before) return drafts;
    shared_.for_each_track([&](Track& track) {
      if (context_.job == JobState::held) return track.drop_plans();
      if (track.is_joint() != shared_.is_sharing || track.history().size() < 2) return;
      if (const auto brief = track.planner().review_now()) drafts.push_back(draft_plan(shared_, track, *brief));
    });
    if (context_.job == JobState::held) shared_.budget.note_plan();
    return drafts;
  }

  // A fence that is recorded only when another stream needs it would land behind later work.
  bool fences_every_free() const override { return shared_.is_sharing; }

  void cache_emptied(std::size_t peak_live) override {
    shared_.budget.note_need(peak_live);
    shared_.budget.note_flush();
  }

  void limit_raised() override {
    if (context_.options.stream_waits != StreamWaits::always) shared_.set_sharing(false);
  }

  void report(Stats& stats) const override {
    stats.large_requests = shared_.of_closed_tracks.large;
    stats.planned_requests = shared_.of_closed_tracks.planned;
    stats.pages_moved = context_.memory.bytes_moved / context_.memory.page_size();
    stats.plans_made = shared_.plans_made;
    for (const PlannedArena* arena : shared_.arenas) stats.address_space += arena->address_space();

    Track::Counts since_planned;
    const Track* busiest = shared_.is_sharing ? shared_.joint.get() : shared_.tracks.front();
    shared_.for_each_track([&](const Track& track) {
      const Track::Counts counts = track.counts();
      stats.large_requests += counts.large;
      stats.planned_requests += counts.planned;
      if (counts.large > busiest->counts().large && track.is_joint() == shared_.is_sharing) busiest = &track;
      if (track.planner().is_following()) stats.phase = Phase::planned;
      since_planned.large += counts.large - track.counts_when_planned.large;
      since_planned.planned += counts.planned - track.counts_when_planned.planned;
    });
    if (since_planned.large > 0) {
      stats.plan_share = static_cast<double>(since_planned.planned) / static_cast<double>(since_planned.large);
    }
    if (busiest->planner().is_following()) return;
    if (context_.job == JobState::held) {
      stats.no_plan_reason = "set_warmup(true) holds planning off until set_warmup(false)";
    } else if (busiest->planner().has_plan()) {
      stats.no_plan_reason = "the requests have stopped following the plan, and no new step has repeated yet";
    } else {
      stats.no_plan_reason = busiest->no_plan_reason;
    }
  }

  std::vector<PlanInfo> plans() const override {
    std::vector<PlanInfo> plans;
    shared_.for_each_track([&](const Track& track) {
      if (track.slots() == nullptr) return;
      plans.push_back(track.slots()->plan().describe());
      plans.back().stream = track.home().timeline().handle;
    });
    return plans;
  }

  const Track* busiest_track() const override {
    return std::ranges::max(shared_.tracks, {}, [](const Track* track) { return track->counts().large; });
  }

 private:
  Context& context_;
  Shared shared_;
};

}  // namespace

std::unique_ptr<Policy> make_planned_policy(Context& context) { return std::make_unique<PlannedPolicy>(context); }

}  // namespace warmalloc::internal
