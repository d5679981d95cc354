// Turns a step that has been found into the entries of a plan. These are pure functions of a snapshot.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "planning/plan.h"
#include "planning/step_finder.h"
#include "planning/tuning.h"

namespace warmalloc::internal {

// Both kinds of draft have been through the plan checker.
struct Draft {
  std::vector<Plan::Entry> entries;
  std::size_t next = 0;  // The entry that the next request should be.
};

// The addresses that a plan may use.
struct Site {
  std::vector<Range> gaps;     // Ascending. Nothing that stays lies there.
  std::vector<Range> extents;  // Ascending. Those that are mapped now, in or around the gaps.
  RangeSet lasting;            // Blocks that stay, so that their extents are paid for whatever the plan does.

  // A live block of the step. Its slot is where it lies, or the plan's first round would need its memory twice.
  struct Straggler {
    Range range;
    std::size_t age = 0;  // In requests; 1 for the last.
  };
  std::vector<Straggler> stragglers;
};

// How many requests from now live memory will be lowest. 0 if it is nearly there.
std::size_t requests_to_trough(Snapshot history, const Step& step);

// The most bytes that the step's slots need at once.
std::size_t planned_peak(Snapshot history, const Step& step);

// Keeps the addresses that the step has just had, if they can be used round after round.
std::optional<Draft> draft_as_seen(Snapshot history, const Step& step, std::size_t alignment);

// Packs the step into the gaps. Gives nothing if they are too small, or if it would take more than `most_bytes` beside
// the extents of lasting blocks.
std::optional<Draft> draft_packed(Snapshot history, const Step& step, const Site& site, std::size_t alignment,
                                  std::size_t most_bytes, const Tuning& tuning);

}  // namespace warmalloc::internal
