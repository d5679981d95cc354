// The quick, seeded run of the model.
#include <gtest/gtest.h>

#include <cstdint>
#include <string>

#include "model/program.h"

namespace warmalloc::model {
namespace {

// Runs those of model_run's seeds that choose `strategy`, so that `model_run --show SEED` explains a failure.
Coverage run_programs(Strategy strategy, std::uint64_t programs) {
  Coverage coverage;
  for (std::uint64_t seed = 0; coverage.programs < programs && !testing::Test::HasFailure(); ++seed) {
    Choices choices(seed);
    if (choose_strategy(choices) != strategy) continue;
    EXPECT_EQ(run_program(strategy, choices, coverage), "") << "See it with: model_run --show " << seed;
  }
  return coverage;
}

void expect_hard_cases(const Coverage& coverage) {
  SCOPED_TRACE(to_string(coverage));
  EXPECT_GT(coverage.reuses_under_own_work, 1000U);
  EXPECT_GT(coverage.captured_allocations, 100U);
  EXPECT_GT(coverage.pending_frees, 100U);
  EXPECT_GT(coverage.streams_destroyed, 100U);
  EXPECT_GT(coverage.out_of_memory_errors, 100U);
  EXPECT_GT(coverage.routed_allocations, 10U);
  EXPECT_GT(coverage.per_thread_allocations, 100U);
  EXPECT_GT(coverage.hand_overs, 10U);
  EXPECT_GT(coverage.requests_beside_stuck_streams, 100U);
  EXPECT_GT(coverage.waits, 100U);
  EXPECT_GT(coverage.interleavings, 10U);
  EXPECT_GT(coverage.device_errors, 0U);
}

TEST(RandomPrograms, AutoGrowthKeepsEveryPromise) { expect_hard_cases(run_programs(Strategy::auto_growth, 40)); }

TEST(RandomPrograms, AutoGrowthV2KeepsEveryPromise) { expect_hard_cases(run_programs(Strategy::auto_growth_v2, 40)); }

TEST(RandomPrograms, CudaMallocAsyncKeepsEveryPromise) {
  expect_hard_cases(run_programs(Strategy::cuda_malloc_async, 40));
}

TEST(RandomPrograms, PlannedKeepsEveryPromiseWhilePlansAreMadeLeftAndRejoined) {
  const Coverage coverage = run_programs(Strategy::planned, 60);
  expect_hard_cases(coverage);
  SCOPED_TRACE(to_string(coverage));
  EXPECT_GT(coverage.pages_moved, 1000U);
  EXPECT_GT(coverage.stream_waits, 1000U);
  EXPECT_GT(coverage.restored_blocks, 10U);
  EXPECT_GT(coverage.growths_on_host, 0U);
  EXPECT_GT(coverage.frees_while_shared, 100U);
  EXPECT_GT(coverage.plans_made, 50U);
  EXPECT_GT(coverage.planned_requests, coverage.allocations / 20);
  EXPECT_GT(coverage.plans_left, 3U);
  EXPECT_GT(coverage.plans_rejoined, 0U);
}

TEST(RandomPrograms, AQueryChangesNothing) {
  const auto run = [](std::uint64_t seed, Queries queries) {
    Choices choices(seed);
    Coverage coverage;
    EXPECT_EQ(run_program(Strategy::planned, choices, coverage, nullptr, queries), "");
    return to_string(coverage);
  };
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    EXPECT_EQ(run(seed, Queries::made), run(seed, Queries::left_out)) << "with seed " << seed;
  }
}

}  // namespace
}  // namespace warmalloc::model
