// What the arenas of the strategy `planned` share.
#pragma once

#include <cstdint>
#include <list>
#include <memory>

#include "planning/budget.h"
#include "strategy/planned/track.h"

namespace warmalloc::internal {

class PlannedArena;

struct Shared {
  explicit Shared(Context& common) : context(common), budget(common.tuning) {}

  // From now on streams may wait for each other, and have one plan. Or no longer.
  void set_sharing(bool on);
  // Whether what the job does now is what it will go on doing. A plan alone does not show that: it may be for the
  // micro-batches of the first step.
  bool is_steady();
  // The addresses of the plans that are being followed, but for that of `except`.
  RangeSet kept_addresses(const Track& except) const;

  template <class Visit>
  void for_each_track(const Visit& visit) const {
    for (Track* track : tracks) visit(*track);
  }

  Context& context;
  bool is_sharing = false;
  std::unique_ptr<Track> joint;
  std::list<PlannedArena*> arenas;  // The one that has last missed its cache comes first.
  std::list<Track*> tracks;         // The default stream's comes first.
  Budget budget;
  PeakWatch peak;
  std::uint64_t plans_made = 0;
  Track::Counts of_closed_tracks;
};

}  // namespace warmalloc::internal
