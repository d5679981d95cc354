// Explanations of a running allocator.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <string>
#include <thread>
#include <vector>

#include "job.h"
#include "support/units.h"
#include "warmalloc/allocator.h"
#include "warmalloc/replay.h"
#include "warmalloc/simulated_device.h"

namespace warmalloc {
namespace {

using internal::kGiB;
using internal::kMiB;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

Options with(Strategy strategy) {
  Options options;
  options.strategy = strategy;
  return options;
}

std::size_t held(const MemoryAccount& it) {
  return it.live + it.pools_live + it.pools_idle + it.pending + it.pinned + it.other_streams + it.idle;
}

class AnyStrategy : public testing::TestWithParam<Strategy> {};

INSTANTIATE_TEST_SUITE_P(Explain, AnyStrategy,
                         testing::Values(Strategy::planned, Strategy::auto_growth, Strategy::auto_growth_v2,
                                         Strategy::cuda_malloc_async),
                         [](const auto& test) { return to_string(test.param); });

TEST_P(AnyStrategy, TheAccountAgreesWithTheStatisticsAndTheDevice) {
  Job job(with(GetParam()), {.capacity = kCard, .lagging = true});
  Allocator& allocator = job.allocator;
  job.device->set_neighbour_bytes(kGiB);
  allocator.reserve(2 * kGiB);
  Stream side = job.device->create_stream();
  for (int step = 0; step < 20; ++step) {
    job.step(3 * kMiB + 1);
    allocator.deallocate(allocator.allocate(100 * kMiB, side));
    void* const shared = allocator.allocate(50 * kMiB);
    job.device->launch(side, shared, 50 * kMiB);
    allocator.record_stream(shared, side);
    allocator.deallocate(shared);

    const MemoryAccount account = allocator.explain().account;
    const Stats stats = allocator.stats();
    ASSERT_EQ(account.live, stats.allocated);
    ASSERT_EQ(account.pending, stats.pending);
    ASSERT_EQ(held(account), job.device->usage().bytes);
    ASSERT_EQ(account.outside, kGiB);
    ASSERT_EQ(held(account) + account.outside + account.free, kCard);
  }
}

TEST_P(AnyStrategy, ExplainingChangesNothing) {
  Job explained(with(GetParam()));
  Job left_alone(with(GetParam()));
  for (int step = 0; step < 30; ++step) {
    ASSERT_EQ(explained.step(step < 25 ? 0 : kMiB), left_alone.step(step < 25 ? 0 : kMiB));
    explained.allocator.explain();
  }
  const Stats stats = explained.allocator.stats();
  const Stats expected = left_alone.allocator.stats();
#define WARMALLOC_EXPECT_SAME(type, member, initial, description) EXPECT_EQ(stats.member, expected.member);
  WARMALLOC_STAT_TABLE(WARMALLOC_EXPECT_SAME)
#undef WARMALLOC_EXPECT_SAME
}

TEST_P(AnyStrategy, ANeighbourIsBlamed) {
  Job job(with(GetParam()));
  job.device->set_neighbour_bytes(6 * kGiB);
  EXPECT_EQ(job.refuse(3 * kGiB).culprit, Culprit::outside);
}

TEST_P(AnyStrategy, TheAddressesOfPoolsAndTagsAreCounted) {
  Job job(with(GetParam()));
  const std::size_t before = job.device->usage().address_bytes - job.allocator.stats().address_space;
  static_cast<void>(job.allocator.allocate({.bytes = kGiB, .pool = job.allocator.create_pool(PoolKind::graph)}));
  job.allocator.begin_tag("weights");
  static_cast<void>(job.allocator.allocate(kGiB));
  job.allocator.end_tag();
  EXPECT_GE(job.allocator.stats().address_space, 2 * kGiB);
  EXPECT_EQ(job.allocator.stats().address_space, job.device->usage().address_bytes - before);
}

TEST(Explain, ALeakIsBlamed) {
  Job job;
  std::size_t steps = 0;
  const Explanation found = job.explain_failure_of([&] {
    for (;; ++steps) job.step(100 * kMiB);
  });
  EXPECT_EQ(found.culprit, Culprit::growth) << found.text;
  EXPECT_EQ(found.groups.at(0).count, steps);
  EXPECT_EQ(found.groups.at(0).growth.steps, steps - 1);
}

TEST(Explain, AnIdlePoolOfEitherKindIsBlamed) {
  for (const PoolKind kind : {PoolKind::chunks, PoolKind::graph}) {
    Job job;
    Stream stream = job.device->create_stream();
    const PoolId pool = job.allocator.create_pool(kind);
    job.allocator.begin_capture(pool, stream);
    job.allocator.deallocate(job.allocator.allocate(5 * kGiB, stream));
    job.allocator.end_capture(pool);
    const Explanation found = job.refuse(4 * kGiB);
    EXPECT_EQ(found.culprit, Culprit::pools_idle);
    EXPECT_EQ(found.account.pools_idle, 5 * kGiB);
  }
}

TEST(Explain, SurvivorsThatPinMemoryAreBlamed) {
  Job job;
  std::vector<void*> blocks(6 * kGiB / kMiB);
  for (void*& block : blocks) block = job.allocator.allocate(kMiB);
  for (std::size_t index = 0; index < blocks.size(); index += 2) job.allocator.deallocate(blocks[index]);
  const Explanation found = job.refuse(4 * kGiB);
  EXPECT_EQ(found.culprit, Culprit::pinned) << found.text;
  EXPECT_NEAR(found.account.pinned, 3 * kGiB, 64 * kMiB);
}

TEST(Explain, ACacheBetweenLiveBlocksIsIdleAndNotPinned) {
  Job job;
  static_cast<void>(job.allocator.allocate(100 * kMiB));
  void* const between = job.allocator.allocate(4 * kGiB);
  static_cast<void>(job.allocator.allocate(100 * kMiB));
  job.allocator.deallocate(between);
  const MemoryAccount account = job.allocator.explain().account;
  job.allocator.empty_cache();
  EXPECT_GT(account.idle, 3 * kGiB);
  constexpr std::size_t kTailPages = 4 * kMiB;  // Only a shortage takes the page after each block.
  EXPECT_EQ(job.allocator.stats().reserved, account.live + account.pinned + kTailPages);
}

TEST(Explain, SleepingBlocksAreAccountedForBesideTheCard) {
  Job job;
  job.step(100 * kMiB);
  job.allocator.sleep();
  const MemoryAccount account = job.allocator.explain().account;
  EXPECT_GE(account.asleep, 100 * kMiB);
  EXPECT_EQ(account.free, kCard);
  EXPECT_EQ(held(account), 0U);
}

TEST(Explain, ALackOfAddressesIsNamed) {
  Job job({}, {.capacity = kCard, .address_space = kGiB});
  const Explanation found = job.refuse(2 * kGiB);
  EXPECT_EQ(found.culprit, Culprit::addresses);
  EXPECT_THAT(found.text, AllOf(HasSubstr("virtual addresses"), HasSubstr("ulimit -v"), Not(HasSubstr("batch"))));
}

TEST(Explain, TheCallbackGetsOneLineAndMayAskForTheRest) {
  Job job;
  job.device->set_neighbour_bytes(6 * kGiB);
  std::string brief;
  std::string whole;
  job.allocator.set_out_of_memory_callback([&](const OutOfMemory& error) {
    brief = error.what();
    whole = job.allocator.explain(error).text;
    return false;
  });
  EXPECT_EQ(job.refuse(3 * kGiB).text, whole);
  EXPECT_EQ(brief, whole.substr(0, whole.find('\n')));
}

TEST(Explain, AFrameworksNotesAreTakenUnlockedAndNeverInsideARequest) {
  Job job;
  const auto block = reinterpret_cast<std::uintptr_t>(job.allocator.allocate(kGiB));
  int calls = 0;
  job.allocator.set_notes_callback([&] {
    calls += static_cast<int>(job.allocator.stats().allocations);
    return FrameworkNotes{.origins = {{"model.cc:7\nmain.cc:3", {block}}}};
  });
  EXPECT_EQ(job.allocator.try_allocate(kCard), nullptr);
  EXPECT_EQ(calls, 0);
  EXPECT_THAT(job.allocator.explain().text, AllOf(HasSubstr("at model.cc:7\n"), HasSubstr("from main.cc:3")));
  job.allocator.set_notes_callback(nullptr);
  EXPECT_EQ(job.allocator.explain().groups.at(0).origin, "");
}

TEST(Explain, ARequestThatItsCallerRescuesIsNoError) {
  Job job;
  std::vector<void*> garbage = {job.allocator.allocate(3 * kGiB), job.allocator.allocate(3 * kGiB)};
  const auto collect = [&] {
    if (garbage.empty()) return false;
    job.allocator.deallocate(garbage.back());
    garbage.pop_back();
    return true;
  };
  EXPECT_NE(job.allocator.allocate({.bytes = 6 * kGiB}, collect), nullptr);
  EXPECT_EQ(job.allocator.stats().out_of_memory_errors, 0U);
  EXPECT_EQ(job.allocator.stats().recoveries, 1U);
  EXPECT_THROW(static_cast<void>(job.allocator.allocate({.bytes = 6 * kGiB}, collect)), OutOfMemory);
  EXPECT_EQ(job.allocator.stats().out_of_memory_errors, 1U);
}

TEST(Explain, TheAccountAddsUpWhileAnotherThreadWorks) {
  Job job;
  std::atomic<bool> done = false;
  std::thread worker([&] {
    for (int step = 0; step < 20; ++step) {
      job.step(kMiB);
      job.allocator.empty_cache();
    }
    done = true;
  });
  do {
    const MemoryAccount account = job.allocator.explain().account;
    EXPECT_EQ(held(account) + account.outside + account.free, kCard);
  } while (!done);
  worker.join();
}

// Layers pile up activations, gradients and optimizer state, one after the other.
TEST(Explain, ARealJobThatIsTooLargeIsNotSaidToLeak) {
  for (const char* name : {"llama_1b_checkpointed", "resnet50"}) {
    const Trace trace =
        read_trace(std::string(WARMALLOC_TRACES "/repeating/") + name + ".csv.gz", {.max_events = 20000});
    const std::size_t peak = replay(trace, {}).stats.max_allocated;
    for (std::size_t percent = 20; percent < 100; percent += 2) {
      const ReplayResult result = replay(trace, {}, {.capacity = peak / 100 * percent});
      EXPECT_THAT(result.out_of_memory, HasSubstr("not known beyond the job's live blocks")) << name << ' ' << percent;
    }
  }
}

}  // namespace
}  // namespace warmalloc
