// The strategy `planned`: learn the step, pack it, and serve from the packing. See docs/design.md.
//
// The life of a plan:
// 1. A Track records the large requests of a stream, and its Planner says when to search them for a step.
// 2. The work in drafting.cc finds the step, and packs it or keeps the addresses that it had. The result is a Plan.
// 3. Slots gives each request its planned addresses: at first through the heap, and after a streak from its own table.
// 4. The Planner judges each round. A bad one leads to a new search, and the plan stays until another replaces it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "strategy/mapped/mapped_arena.h"
#include "strategy/planned/track.h"

namespace warmalloc::internal {

// Knows all tracks, and decides which are in use: each stream's own, or the joint one.
class PlannedPolicy final : public Policy {
 public:
  using Tracks = std::list<Track*>;

  explicit PlannedPolicy(Context& context) : context_(context) {}

  Strategy strategy() const override { return Strategy::planned; }
  std::unique_ptr<Arena> open_arena(std::shared_ptr<Timeline> timeline) override;
  std::vector<std::unique_ptr<Work>> warmup_set(JobState before) override;
  // A fence that is recorded only when another stream needs it would land behind later work.
  bool fences_every_free() const override { return context_.streams_share; }
  void step_marked() override;
  void limit_raised() override;
  void report(Stats& stats) const override;
  std::vector<PlanInfo> plans() const override;
  const Track* busiest_track() const override;

  Context& context() const { return context_; }
  Track& joint_track() const { return *joint_; }
  Tracks::iterator add_track(Track& track) { return tracks_.insert(tracks_.end(), &track); }
  void remove_track(Tracks::iterator track);
  void note_plan_made(const Track& planned);

  // Streams *share* during a shortage: they use the joint track, and may wait for each other. Each miss calls this to
  // begin or end the sharing. Returns whether it has done either.
  bool review_sharing(MappedArena& arena, std::size_t size, Retry retry);
  // Ends warmup if the peak of live memory has held. Returns whether the job is *steady*: what it does now is what it
  // will go on doing. A plan alone does not show that, since it may be for the micro-batches of the first step.
  bool review_peak();

 private:
  bool set_sharing(bool on);

  Context& context_;
  std::unique_ptr<Track> joint_;
  Tracks tracks_;              // The default stream's comes first.
  std::size_t shortfall_ = 0;  // The largest request that has run short since the streams began to share.
  PeakWatch peak_;
  std::uint64_t plans_made_ = 0;
  Track::Counts of_removed_tracks_;
};

// The device must have virtual memory.
std::unique_ptr<Policy> make_planned_policy(Context& context);

// The work of searching the track's history for a step that meets `criteria`, and of installing a plan for it.
std::unique_ptr<Work> draft_plan(PlannedPolicy& policy, Track& track, const StepCriteria& criteria);

}  // namespace warmalloc::internal
