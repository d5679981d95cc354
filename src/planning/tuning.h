// The numbers that steer plans, moves and the sizes of extents. `make ablate` switches each row off in turn, and fails
// unless that is a net loss.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "support/units.h"

// X(type, name, value, value when off, reason)
// clang-format off
#define WARMALLOC_TUNING_TABLE(X)                                                                                      \
  /* The sizes of extents. */                                                                                          \
  X(std::size_t, fine_extents_per_cell, 6, SIZE_MAX,                                                                   \
    "A job maps at most this many extents smaller than a cell for each cell that it has, which bounds their cost.")    \
  /* Optional moves. */                                                                                                \
  X(std::size_t, moves_per_cell, 1, 0,                                                                                 \
    "The allowance: this many moves for each extent that expandable segments would have created.")                     \
  X(std::size_t, least_slack, 24 * kMiB, 0,                                                                            \
    "A job may hold this much above its live memory without moves, since the edges of its extents take as much.")      \
  X(std::size_t, slack_for_pending, 2, 0,                                                                              \
    "A job may also hold this many times its pending memory, which depends on the GPU's lag and not on moves.")        \
  X(std::size_t, moving_steps_per_slack, 3, 1,                                                                         \
    "A job with no plan in sight gets more slack each time that this many of its steps have moved extents.")           \
  /* Detours. */                                                                                                       \
  X(std::size_t, least_lead, 160 * kMiB, SIZE_MAX,                                                                     \
    "A closed job makes detours while it holds this much less than best fit needs. They scatter blocks a little.")     \
  /* Plans. */                                                                                                         \
  X(double, repeats_when_told, 1.5, 2,                                                                                 \
    "At set_warmup(false), half of a second repeat will do as evidence of a step, since first steps often differ.")    \
  X(std::size_t, least_packing_gain, 60 * kMiB, SIZE_MAX,                                                              \
    "A step is packed if that saves this much over the addresses that it had. Otherwise it keeps those.")              \
  X(bool, pack_at_trough, true, false,                                                                                 \
    "Blocks that are live when a step is packed keep their addresses, so packing waits until they are fewest.")
// clang-format on

namespace warmalloc::internal {

struct Tuning {
#define WARMALLOC_DECLARE_TUNING(type, name, value, off, reason) type name = value;
  WARMALLOC_TUNING_TABLE(WARMALLOC_DECLARE_TUNING)
#undef WARMALLOC_DECLARE_TUNING
};

// What a new allocator copies. Only the ablation changes it.
inline constinit Tuning default_tuning;

// Three sizes that a promise of the docs needs. They cost driver time, so the ablation would reject them as rows above.

// A block of this size that takes new memory gets one extent, so that it has one handle to register or to export.
constexpr std::size_t kOwnExtentFrom = 256 * kMiB;
// Extents shrink until the room above the job's peak holds this many. Pinned ones could fill it otherwise, and the job
// would not fit a device that is little larger than its live memory.
constexpr std::size_t kExtentsInMargin = 512;
// Some kernels read a little past their operand. So this much after a block, its *tail*, has memory too.
constexpr std::size_t kTail = 4096;

// The small heap may grow this far beyond the peak of its live blocks, so that every size keeps its list. That makes
// hits faster, and the ablation takes no times.
constexpr std::size_t kSmallAllowance = 8 * kMiB;

// The numbers below say how the heuristics are applied, and cannot be switched off. A name that ends in Part is a
// divisor.

// Requests up to this size have a heap of their own, as in PyTorch. They are too many and too irregular to plan.
constexpr std::size_t kLargestSmall = kMiB;
// A tag's heap maps no further past a request than this part of what lies below it.
constexpr std::size_t kTagFillPart = 16;
// Blocks that get an extent of their own may leave this much unused, and this part of their sizes.
constexpr std::size_t kMostPadding = 24 * kMiB;
constexpr std::size_t kPaddingPart = 512;
// Such a block still counts as taking new memory if no more than this part of it has cells, which are then replaced.
constexpr std::size_t kReplacedPart = 8;

// So many requests that a plan serves save the host about the time of one move, and so earn one.
constexpr std::size_t kPlannedRequestsPerMove = 256;
// Detours stop once the allowance could no longer move this part of what the job holds.
constexpr std::size_t kMoveBackPart = 2;
// A plan that the job has left is dropped once moves have passed the allowance by this part of it.
constexpr std::size_t kOverdraftPart = 2;
// Slack starts at this part of the job, and starts over when the peak of live memory has grown by the second.
constexpr std::size_t kFirstSlackPart = 200;
constexpr std::size_t kRegrowthPart = 8;
// A stream that pauses for fewer requests than this overlaps with the others, and does not take turns with them.
constexpr std::size_t kLeastPause = 256;
// Streams stop sharing once this part of the device is free, or as much as they have lacked.
constexpr std::size_t kRoomyPart = 4;

// Live memory is level while it stays within this part, of its peak or of its swing.
constexpr std::size_t kLevelPart = 32;
// The peak of live memory has held once it has been level for kManyRepeats times the requests that led to it, plus
// kLeastRequestsToSettle. A peak that merely has not doubled needs kDoublingPatience times as many.
constexpr std::size_t kLeastRequestsToSettle = 1024;
constexpr std::size_t kDoublingPatience = 3;
// Live memory is at its trough within this part of its swing.
constexpr std::size_t kTroughPart = 256;

// Fewer repeating requests than this are no evidence of a step, and more than the second are evidence enough.
constexpr std::size_t kLeastCoverage = 64;
constexpr std::size_t kAmpleCoverage = 4096;
// A sequence that repeats this often does not do so by chance.
constexpr std::size_t kManyRepeats = 4;
// A step explains this part of the requests that no plan has served.
constexpr std::size_t kExplainedPart = 3;
// A step's lifetimes are learnt from this many repeats.
constexpr std::size_t kRepeatsToConsult = 8;
// The widths up to which a packing tries filling the gaps between lasting blocks.
constexpr std::array<std::size_t, 5> kNarrowGaps = {SIZE_MAX, kGiB, 256 * kMiB, 64 * kMiB, 16 * kMiB};
// A packing within this part of the least possible is not worth improving.
constexpr std::size_t kNegligiblePart = 2000;
// A round is bad if more than this part of its requests miss their slots, or if any needs the driver once the plan's
// memory has been mapped.
constexpr std::size_t kBadRoundPart = 32;

// Bounds on time, which keep each request's share of the work constant.

// A search for a step reads the whole history. So searches are apart by this part of the recent unplanned requests, and
// come to no more than kMostReadsPerRequest reads for each request.
constexpr std::size_t kSearchIntervalPart = 4;
constexpr std::size_t kMostReadsPerRequest = 32;
// A search tries so many periods, and so many multiples of each.
constexpr std::size_t kMostPeriods = 4;
constexpr std::size_t kMostMultiples = 64;
// Whether a job is closed is judged anew after this part of its history.
constexpr std::size_t kClosureIntervalPart = 16;
// Engaging a plan visits every slot, and so is earned by a streak of this part of a round.
constexpr std::size_t kEngagingPart = 16;
// Unless memory is short, a search for room looks at so many arenas, at so many gaps of its own heap, at so many of
// each other heap, and at so many blocks in all in one walk.
constexpr std::size_t kMostDonors = 64;
constexpr std::size_t kMostCandidates = 128;
constexpr std::size_t kMostCandidatesOfDonor = 16;
constexpr std::size_t kMostVisits = 1024;

}  // namespace warmalloc::internal
