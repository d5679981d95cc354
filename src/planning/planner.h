// Decides when a job gets a plan, a new one, or none.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "planning/history.h"
#include "planning/step_finder.h"
#include "planning/tuning.h"

namespace warmalloc::internal {

enum class PlanState : std::uint8_t {
  searching,  // There is no plan.
  drafting,   // A snapshot is being searched, and perhaps packed, without the lock. Any plan so far stays in force.
  backing,    // The plan's first round, in which its memory is mapped.
  following,
  diverted,  // Requests have stopped following the plan. It is only kept in case its step comes back.
};

enum class PlanEvent : std::uint8_t { draft_begun, plan_made, round_kept, round_missed, memory_released, dropped };

constexpr PlanState transition(PlanState state, PlanEvent event) {
  switch (event) {
    case PlanEvent::draft_begun: return PlanState::drafting;
    case PlanEvent::plan_made: return PlanState::backing;
    case PlanEvent::round_kept: return state == PlanState::searching ? state : PlanState::following;
    case PlanEvent::round_missed: return state == PlanState::searching ? state : PlanState::diverted;
    case PlanEvent::memory_released: return state == PlanState::following ? PlanState::backing : state;
    case PlanEvent::dropped: return PlanState::searching;
  }
  return state;
}

// What a search has to find for a plan to be worth making.
struct Brief {
  bool just_told = false;        // The user has just said that warmup is over.
  bool is_steady = false;        // The job is past its first steps.
  std::size_t recent = 0;        // How many of the last requests no good plan has served.
  std::size_t least_period = 0;  // The plan in force is good enough for any shorter step.
  std::size_t quiet = 0;         // How many of the last requests have needed no memory to be mapped.
  std::size_t undisturbed = 0;   // In how many of them no other stream has taken any of the memory.
  bool may_wait_for_trough = true;
  std::size_t last_period = 0;  // Of the step that was last planned.
  std::size_t last_coverage = 0;
};

// A pure function of the snapshot.
std::optional<Step> choose_step(Snapshot history, const Brief& brief, const Tuning& tuning);

// It sees only counts of requests, and whoever owns the plan acts on what it says.
class Planner {
 public:
  Planner(const History& history, const Tuning& tuning) : history_(history), tuning_(tuning) {}

  PlanState state() const { return state_; }
  bool has_plan() const { return length_ != 0; }
  bool is_failing() const { return trouble_ > tuning_.trouble_limit; }
  bool is_following() const { return has_plan() && state_ != PlanState::diverted && !is_useless(); }
  // Whether a request has missed its slot within the last round.
  bool is_in_doubt() const { return history_.end() < doubted_until_; }
  // Whether so many have missed in this round, and at a cost, that the other slots would only be in their way.
  bool is_overwhelmed() const {
    return tuning_.give_way && misses_ > length_ / kWrongRoundPart + kStraysWhenLost &&
           last_growth_ > std::max(last_review_, backed_at_);
  }
  // Switching plans visits every slot, so it must not happen at every other request.
  bool may_switch() const {
    return state_ != PlanState::drafting && history_.end() - installed_at_ > length_ / kSwitchingPart;
  }

  // What has happened to requests.
  void note_miss();
  void note_growth() { last_growth_ = history_.end() + 1; }
  void note_loss() { last_loss_ = history_.end(); }
  void note_release();
  // The stream has begun on memory that another has left. It may be about to pass that on, and a plan of its own would
  // pull it back to other addresses at each turn. So it has to last before it is searched.
  void note_guest() {
    if (!has_plan()) next_review_ = std::max(next_review_, history_.end() + kAmpleCoverage);
  }

  bool review_is_due() const { return history_.end() >= next_review_; }
  // Judges the round that has ended. Returns a brief if it is time for a search, which then counts as begun.
  std::optional<Brief> review(bool is_steady);
  // The same, when the user says that warmup is over.
  std::optional<Brief> review_now();

  // How a search ends. `requests` is how long to wait before the next, or 0 for as long as usual.
  void end_draft(std::size_t requests = 0);
  void note_step(const Step& step);
  // The step packs badly. That says nothing of the addresses that it has once it runs without the driver.
  void note_bad_packing(const Step& step, const Brief& brief);
  // A plan of that shape is now in force.
  void install(std::size_t period, std::size_t length);
  void drop();

 private:
  void apply(PlanEvent event) { state_ = transition(state_, event); }
  bool is_useless() const { return is_failing() && mostly_missed_; }
  std::size_t search_interval() const;
  bool judge_round();
  Brief begin_draft(bool is_steady);

  const History& history_;
  const Tuning& tuning_;
  Serial next_review_{};
  PlanState state_ = PlanState::searching;
  std::size_t period_ = 0;
  std::size_t length_ = 0;

  Serial last_review_{};
  Serial next_search_{};
  Serial installed_at_{};
  Serial backed_at_{};  // Until then, growth is no fault of the plan.
  Serial last_growth_{};
  Serial last_loss_{};
  Serial unplanned_since_{};
  Serial doubted_until_{};

  std::size_t misses_ = 0;  // Since the last review.
  bool mostly_missed_ = false;
  double trouble_ = 0;
  std::size_t rounds_in_the_way_ = 0;  // Since the last good round, those that it was no use in and that had to grow.
  bool awaits_trough_ = false;
  std::size_t last_period_ = 0;
  std::size_t last_coverage_ = 0;
  bool awaits_quiet_ = false;
};

}  // namespace warmalloc::internal
