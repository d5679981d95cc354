#include "strategy/planned/planned.h"

#include <algorithm>
#include <utility>

#include "strategy/planned/planned_arena.h"

namespace warmalloc::internal {
namespace {

// Whether there may be memory that only waiting for another stream would free.
bool others_hold_memory(const Context& context, const MappedArena& arena) {
  return context.pending.awaits_streams() || std::ranges::any_of(context.donors, [&](MappedArena* donor) {
           if (donor == &arena || donor->role() != MappedArena::Role::stream) return false;
           return donor->is_resting() ? donor->idle_until() > donor->timeline()->done
                                      : donor->large().mapped_bytes() > 0;
         });
}

}  // namespace

std::unique_ptr<Policy> make_planned_policy(Context& context) { return std::make_unique<PlannedPolicy>(context); }

// Tracks

std::unique_ptr<Arena> PlannedPolicy::open_arena(std::shared_ptr<Timeline> timeline) {
  auto arena = std::make_unique<PlannedArena>(*this, std::move(timeline));
  if (joint_ == nullptr) {
    joint_ = std::make_unique<Track>(arena->large(), true);
    add_track(*joint_);
  }
  return arena;
}

void PlannedPolicy::remove_track(Tracks::iterator track) {
  of_removed_tracks_.large += (*track)->counts().large;
  of_removed_tracks_.planned += (*track)->counts().planned;
  tracks_.erase(track);
}

void PlannedPolicy::note_plan_made(const Track& planned) {
  for (Track* track : tracks_) {
    if (track == &planned || !track->is_on_plan()) track->counts_when_planned = track->counts();
  }
  ++plans_made_;
  context_.apply(JobEvent::plan_made);
}

// Sharing

bool PlannedPolicy::set_sharing(bool on) {
  if (std::exchange(context_.streams_share, on) == on) return false;
  // The requests that follow go to other tracks, so no plan holds any longer.
  for (Track* track : tracks_) track->drop_plan();
  return true;
}

bool PlannedPolicy::review_sharing(MappedArena& arena, std::size_t size, Retry retry) {
  const Memory& memory = context_.memory;
  const StreamWaits allowed = context_.options.stream_waits;
  if (allowed == StreamWaits::never || !memory.driver.has_stream_waits()) return false;
  const Block* fit = arena.heap_for(size).best_fit(size);
  const std::size_t missing = fit != nullptr ? memory.pages.missing({fit->address, fit->address + size}) : size;
  if (retry.was_refused || missing > memory.likely_room() || allowed == StreamWaits::always) {
    shortfall_ = std::max(context_.streams_share ? shortfall_ : 0, size);
    return !context_.streams_share && missing > 0 && others_hold_memory(context_, arena) && set_sharing(true);
  }
  const std::size_t roomy = std::min(2 * shortfall_ + memory.pages.cell_size(), memory.quota.capacity() / kRoomyPart);
  return memory.likely_room() >= roomy && set_sharing(false);
}

void PlannedPolicy::limit_raised() {
  if (context_.options.stream_waits != StreamWaits::always) set_sharing(false);
}

// Warmup

bool PlannedPolicy::review_peak() {
  const bool has_held = peak_.has_held(context_.allocated.high_water(), context_.allocations);
  if (has_held) context_.apply(JobEvent::peak_held);
  return context_.job == JobState::told || (has_held && context_.job != JobState::held);
}

std::vector<std::unique_ptr<Work>> PlannedPolicy::warmup_set(JobState before) {
  std::vector<std::unique_ptr<Work>> drafts;
  // Frameworks may call set_warmup after every step.
  if (context_.job == before) return drafts;
  for (Track* track : tracks_) {
    if (context_.job == JobState::held) {
      track->drop_plan();
    } else if (track->is_joint() == context_.streams_share && track->history().size() >= 2 && !track->is_drafting) {
      drafts.push_back(draft_plan(*this, *track, track->review_when_told(context_.tuning)));
    }
  }
  return drafts;
}

void PlannedPolicy::step_marked() {
  for (Track* track : tracks_) track->mark_step();
}

// Reporting

void PlannedPolicy::report(Stats& stats) const {
  stats.large_requests = of_removed_tracks_.large;
  stats.planned_requests = of_removed_tracks_.planned;
  stats.pages_moved = context_.memory.bytes_moved / context_.memory.page_size();
  stats.plans_made = plans_made_;

  Track::Counts since_planned;
  const Track* busiest = context_.streams_share ? joint_.get() : tracks_.front();
  for (const Track* track : tracks_) {
    const Track::Counts counts = track->counts();
    stats.large_requests += counts.large;
    stats.planned_requests += counts.planned;
    if (counts.large > busiest->counts().large && track->is_joint() == context_.streams_share) busiest = track;
    if (track->is_on_plan()) stats.phase = Phase::planned;
    since_planned.large += counts.large - track->counts_when_planned.large;
    since_planned.planned += counts.planned - track->counts_when_planned.planned;
  }
  if (since_planned.large > 0) {
    stats.plan_share = static_cast<double>(since_planned.planned) / static_cast<double>(since_planned.large);
  }
  if (busiest->is_on_plan()) return;
  if (context_.job == JobState::held) {
    stats.no_plan_reason = "set_warmup(true) holds planning off until set_warmup(false)";
  } else if (busiest->slots() != nullptr) {
    stats.no_plan_reason = "the requests have stopped following the plan, and no new step has repeated yet";
  } else {
    stats.no_plan_reason = busiest->no_plan_reason;
  }
}

std::vector<PlanInfo> PlannedPolicy::plans() const {
  std::vector<PlanInfo> plans;
  for (const Track* track : tracks_) {
    if (track->slots() == nullptr) continue;
    plans.push_back(track->slots()->plan().describe());
    plans.back().stream = track->home().timeline().handle;
  }
  return plans;
}

const Track* PlannedPolicy::busiest_track() const {
  return std::ranges::max(tracks_, {}, [](const Track* track) { return track->counts().large; });
}

}  // namespace warmalloc::internal
