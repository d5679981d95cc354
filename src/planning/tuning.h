// Every number that steers `planned`. `make ablate` switches each off in turn, and shows what gets worse.
#pragma once

#include <cstddef>

#include "support/units.h"

// X(type, name, value, value when off, reason)
// clang-format off
#define WARMALLOC_TUNING_TABLE(X)                                                                                      \
  /* The sizes of extents. */                                                                                          \
  X(std::size_t, extent, 16 * kMiB, 2 * kMiB,                                                                          \
    "A call costs the same for any size, but a survivor pins its whole extent.")                                       \
  X(std::size_t, extents_in_job, 128, 1,                                                                               \
    "A job too small for this many extents gets ones of half the size, which pin less.")                               \
  X(std::size_t, known_extent, 64 * kMiB, 16 * kMiB,                                                                   \
    "Where the need is known, for a plan or after empty_cache, few extents are pinned, so they can be larger.")        \
  X(std::size_t, weight_extent, 64 * kMiB, 0,                                                                          \
    "Weights stay, so larger extents within them pin nothing, and a sleep has fewer to unmap.")                        \
  X(bool, small_bites, true, false,                                                                                    \
    "Small heaps grow by more than a page where the job can afford it, so that they seldom grow again.")               \
  X(std::size_t, extents_in_margin, 512, 1,                                                                            \
    "Extents shrink until the room above the job's peak holds this many, so that pinned ones cannot fill it.")         \
  /* What may be idle before extents are moved rather than created. */                                                 \
  X(std::size_t, least_slack, 24 * kMiB, 2 * kMiB,                                                                     \
    "The edges of extents alone cost a small job this much.")                                                          \
  X(double, slack_for_changing_shapes, 0.011, 0,                                                                       \
    "With this much, best fit finds room for most shapes that it has not seen.")                                       \
  X(bool, await_emerging_step, true, false,                                                                            \
    "A job that has begun to repeat does not get that slack, since a plan will soon end its moves.")                   \
  X(double, slack_for_pending, 0.03, 0,                                                                                \
    "How much is pending depends on how far the GPU lags, and a wait for a move only hides that for a while.")         \
  X(double, rent_ms_per_gib, 5, 1e9,                                                                                   \
    "Slack doubles each time that moves have cost this much for each GiB of the peak, and of ten more.")               \
  X(double, host_wait_ms, 12, 0,                                                                                       \
    "What a move is charged for draining its stream.")                                                                 \
  /* Streams of which none leads, as in a server with one for each thread. */                                          \
  X(bool, lend_to_peers, true, false,                                                                                  \
    "Each is always at work, so only parts of its free blocks are ever finished.")                                     \
  X(std::size_t, fence_batch, 256 * kMiB, SIZE_MAX,                                                                    \
    "Each records a fence once it has freed this much, which has taken the GPU far longer than a fence takes.")        \
  X(double, peers_beyond, 1.5, 0,                                                                                      \
    "Moves cost driver time, so they lend only once they would reserve this many times the peak of live memory.")      \
  X(double, least_spare, 0.25, 0,                                                                                      \
    "One that has lately needed all but this share of its memory would want a loan back at once.")                     \
  X(bool, peers_keep_addresses, true, false,                                                                           \
    "They lend extents, and not addresses, which would leave no heap in one piece.")                                   \
  /* Where blocks go without a plan. */                                                                                \
  X(std::size_t, smallest_small, 64 * 1024, 0,                                                                         \
    "Smaller blocks have a heap of their own, so that kept scalars pin no pages of the others.")                       \
  X(std::size_t, small_allowance, 4 * kMiB, 0,                                                                         \
    "Small heaps may grow this far while the job is learnt, so that every size keeps its list.")                       \
  X(bool, weights_to_top, true, false,                                                                                 \
    "Blocks the size of a weight go to the highest fit, or optimizer state would cut up the activations' room.")       \
  /* When there is a plan. */                                                                                          \
  X(double, repeats_when_told, 1.5, 2,                                                                                 \
    "At set_warmup(false), half of a second repeat will do: first steps often differ.")                                \
  X(bool, plan_as_seen, true, false,                                                                                   \
    "A step that has run without the driver keeps its addresses, so that nothing moves.")                              \
  X(bool, pack_at_trough, true, false,                                                                                 \
    "Blocks that are live when a plan is packed stay outside it, so packing waits until they are fewest.")             \
  X(std::size_t, smallest_kept_straggler, 64 * kMiB, SIZE_MAX,                                                         \
    "Those that are live even then keep their addresses, if their memory is worth a place of its own.")                \
  X(bool, pack_between_survivors, true, false,                                                                         \
    "A plan fills the gaps between lasting blocks where that saves memory.")                                           \
  X(bool, weigh_plans, true, false,                                                                                    \
    "Some steps pack badly, as a growing cache does, and are better off without a plan.")                              \
  X(double, trouble_limit, 2, 1e9,                                                                                     \
    "Three bad rounds in a row pass this and start a search. An evaluation pass now and then does not.")               \
  X(bool, give_way, true, false,                                                                                       \
    "A round that has gone wrong and has to grow leaves the plan, whose slots would cut its memory up.")               \
  X(bool, pass_memory_on, true, false,                                                                                 \
    "Streams that take turns at one call's memory get no plans, each of which would hold it back.")                    \
  X(bool, keep_standby, true, false,                                                                                   \
    "The plan before is kept: training's during a long evaluation, and the other way round.")
// clang-format on

namespace warmalloc::internal {

struct Tuning {
#define WARMALLOC_DECLARE_TUNING(type, name, value, off, reason) type name = value;
  WARMALLOC_TUNING_TABLE(WARMALLOC_DECLARE_TUNING)
#undef WARMALLOC_DECLARE_TUNING
};

// What a new allocator copies. Only the ablation changes it.
inline constinit Tuning default_tuning;

// The rest say how those are applied, and have no "off". A name that ends in Part is a divisor.

// Smaller requests are too many and too irregular to plan.
constexpr std::size_t kSmallestLarge = kMiB;
// A weight goes to the top only beside requests so many times its size.
constexpr std::size_t kFarLarger = 32;

// A job is loading while it has freed no more than this part of what it has asked for.
constexpr std::size_t kLoadingPart = 16;

// An extent is at most these parts: of the job, where its need is known; of a small heap, or of the job for one.
constexpr std::size_t kKnownExtentPart = 256;
constexpr std::size_t kSmallHeapPart = 32;
constexpr std::size_t kSmallExtentPart = 4096;
// The room above the job's peak holds at least this many of a plan's extents.
constexpr std::size_t kPlanExtentsInMargin = 8;
// The small heaps' allowance grows by this part of the job.
constexpr std::size_t kSmallAllowancePart = 2048;
// Slack is never more than this share of the need, and is forgotten when the need has grown by this part.
constexpr double kMostSlack = 0.5;
constexpr std::size_t kRegrowthPart = 8;
// The rent of a job is as if it were this much larger.
constexpr double kRentBaseGibibytes = 10;

// Live memory is level while it stays within this part, of its peak or of its swing.
constexpr std::size_t kLevelPart = 32;
// A peak has held after kManyRepeats times the requests that led to it, and these. One that merely has not doubled
// takes so many times longer.
constexpr std::size_t kLeastRequestsToSettle = 1024;
constexpr std::size_t kDoublingPatience = 3;
// Live memory is at its trough within this part of its swing.
constexpr std::size_t kTroughPart = 256;

// Fewer repeating requests than this are no evidence of a step, and more than the second are evidence enough.
constexpr std::size_t kLeastCoverage = 64;
constexpr std::size_t kAmpleCoverage = 4096;
// So many repeats are no chance.
constexpr std::size_t kManyRepeats = 4;
// A step explains this part of the unplanned requests; less will do when told, and less again shows that one emerges.
constexpr std::size_t kExplainedPart = 3;
constexpr std::size_t kExplainedPartWhenTold = 5;
constexpr std::size_t kEmergingPart = 8;
// A step's irregular requests stay under this part of it, and its lifetimes are learnt from this many repeats.
constexpr std::size_t kIrregularPart = 4;
constexpr std::size_t kRepeatsToConsult = 8;
// A packing within this part of the floor is not worth improving.
constexpr std::size_t kNegligiblePart = 2000;

// Trouble is a count of bad rounds. It fades by this with each round, and is forgotten below the second.
constexpr double kTroubleFading = 0.75;
constexpr double kTroubleForgotten = 0.1;
// A round is bad if more than this part of its requests miss their slots, and has gone wrong past the second.
constexpr std::size_t kBadRoundPart = 32;
constexpr std::size_t kWrongRoundPart = 4;
// After this many requests that the plan does not know, the job has gone off to do something else.
constexpr std::size_t kStraysWhenLost = 16;

// Bounds on time, which keep each request's share of the work constant.

// A search for a step reads the whole history. They are this part of the unplanned requests apart, and never come to
// more reads than the second for each request.
constexpr std::size_t kSearchIntervalPart = 4;
constexpr std::size_t kMostReadsPerRequest = 32;
// It tries so many periods, and so many multiples of each.
constexpr std::size_t kMostPeriods = 4;
constexpr std::size_t kMostMultiples = 64;
// Engaging a plan and switching to another visit every slot, and so are earned by these parts of a round.
constexpr std::size_t kEngagingPart = 16;
constexpr std::size_t kSwitchingPart = 4;
// Unless memory is short, a search for room looks at so many streams, at so many holes or fits, at so many free blocks
// of each other heap, and at so many blocks in all in one walk.
constexpr std::size_t kMostDonors = 64;
constexpr std::size_t kMostCandidates = 128;
constexpr std::size_t kMostCandidatesOfDonor = 16;
constexpr std::size_t kMostVisits = 1024;

}  // namespace warmalloc::internal
