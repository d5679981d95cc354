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
  X(bool, small_bites, true, false,                                                                                    \
    "Small heaps grow by more than a page where the job can afford it, so that they seldom grow again.")               \
  X(std::size_t, extents_in_margin, 512, 1,                                                                            \
    "Extents shrink until the room above the job's peak holds this many, so that pinned ones cannot fill it.")         \
  /* What may be idle before extents are moved rather than created. */                                                 \
  X(double, slack, 0.002, 0,                                                                                           \
    "A share of the peak that saves the moves which would gain least.")                                                \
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
  /* Where blocks go without a plan. */                                                                                \
  X(std::size_t, smallest_small, 64 * 1024, 0,                                                                         \
    "Smaller blocks have a heap of their own, so that kept scalars pin no pages of the others.")                       \
  X(std::size_t, small_allowance, 4 * kMiB, 0,                                                                         \
    "Small heaps may grow this far while the job is learnt, so that every size keeps its list.")                       \
  X(bool, keep_refetched, true, false,                                                                                 \
    "Small heaps that have had to fetch back what was moved out of them keep it from then on.")                        \
  X(bool, weights_to_top, true, false,                                                                                 \
    "Blocks the size of a weight go to the highest fit, or optimizer state would cut up the activations' room.")       \
  /* When there is a plan. */                                                                                          \
  X(double, repeats_when_told, 1.5, 2,                                                                                 \
    "At set_warmup(false), half of a second repeat will do: first steps often differ.")                                \
  X(bool, must_reach_peak, true, false,                                                                                \
    "An optimizer's loop repeats too, but far below the job's peak.")                                                  \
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
    "Three bad rounds in a row pass this and end a plan. An evaluation pass now and then does not.")                   \
  X(bool, give_way, true, false,                                                                                       \
    "A round that has gone wrong and has to grow leaves the plan, whose slots would cut its memory up.")               \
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

// The rest are definitions and bounds, which have no "off".

// Smaller requests are too many and too irregular to plan.
constexpr std::size_t kSmallestLarge = kMiB;
// Fewer repeating requests than this are no evidence of a step, and more than the second are evidence enough.
constexpr std::size_t kLeastCoverage = 64;
constexpr std::size_t kAmpleCoverage = 4096;
// So many repeats are no chance.
constexpr std::size_t kManyRepeats = 4;
// A search reads the whole history, which must not come to more reads than this for each request.
constexpr std::size_t kMostReadsPerRequest = 32;
// Trouble is a count of bad rounds that fades by this with each round.
constexpr double kTroubleFading = 0.75;
// A round is bad if more than one request in this many misses its slot.
constexpr std::size_t kRequestsPerMiss = 32;
// After this many requests that the plan does not know, the job has gone off to do something else.
constexpr std::size_t kStraysWhenLost = 16;
// Slack is never more than this share of the need.
constexpr double kMostSlack = 0.5;
// A search for room, or for idle extents, looks at no more streams and free blocks than this, unless memory is short.
constexpr std::size_t kMostDonors = 64;
constexpr std::size_t kMostCandidates = 128;

}  // namespace warmalloc::internal
