// Reserves, quotas, headroom and overflow to the host, beside a neighbour that takes what it can.
#include "safety/rig.h"

namespace warmalloc::safety {
namespace {

using Quota = RigForEachStrategy;
using Reserve = RigForEachStrategy;
using Headroom = RigForEachStrategy;
WARMALLOC_FOR_EACH_STRATEGY(Quota);
WARMALLOC_FOR_EACH_STRATEGY(Reserve);
WARMALLOC_FOR_EACH_STRATEGY(Headroom);

TEST_P(Quota, AnEmptyCacheServesARequestAsLargeAsTheQuota) {
  options.memory_limit = kGiB;
  for (const std::size_t initial : {256 * kMiB, std::size_t{0}}) {
    options.initial_reserve = initial;
    start();
    EXPECT_EQ(held(), initial);
    use(kGiB);
    EXPECT_EQ(device->usage().peak_bytes, kGiB);
  }
}

TEST_P(Quota, BindsEvenWhenSmallerThanTheDriversUnitOfGrowth) {
  options.memory_limit = 10 * kMiB;
  start();
  void* block = use(5 * kMiB);
  EXPECT_EQ(refusal_of(20 * kMiB), Cause::limit);
  release(block);
  for (int round = 0; round < 10'000; ++round) release(use(5 * kMiB));
  allocator->empty_cache();

  EXPECT_LE(device->usage().peak_bytes, 10 * kMiB);
  const Stats last = stats();
  EXPECT_EQ(last.out_of_memory_errors, 1U);
  EXPECT_THAT((std::vector{last.requested, last.allocated, last.pending, last.reserved}), testing::Each(0U));
}

TEST_P(Quota, ANeighbourChangesNeitherOwnStatisticsNorTheQuota) {
  options.memory_limit = 8 * kGiB;
  start(32 * kGiB);
  EXPECT_EQ(allocator->memory_info().used, 0U);
  use(2 * kGiB);
  const std::size_t used = 2 * kGiB + (GetParam() == Strategy::planned ? kTailPage : 0);
  for (const std::size_t neighbour : {10 * kGiB, std::size_t{0}}) {
    ASSERT_TRUE(device->set_neighbour_bytes(neighbour));
    const MemoryInfo info = allocator->memory_info();
    EXPECT_EQ((std::vector{info.total, info.used, info.free, info.outside, info.device_total}),
              (std::vector{8 * kGiB, used, 8 * kGiB - used, neighbour, 32 * kGiB}));
    EXPECT_EQ(stats().reserved, used);
    EXPECT_EQ(stats().limit, 8 * kGiB);
  }
  use(6 * kGiB);
}

TEST_P(Quota, ARefusalNamesTheQuotaOrTheDevice) {
  options.memory_limit = kGiB;
  start(4 * kGiB);
  EXPECT_EQ(refusal_of(kGiB + 64 * kMiB), Cause::limit);
  ASSERT_TRUE(device->set_neighbour_bytes(4 * kGiB - 256 * kMiB));
  EXPECT_EQ(allocator->memory_info().free, 256 * kMiB);
  EXPECT_EQ(refusal_of(512 * kMiB), Cause::device);
}

TEST_P(Quota, TheSmallerOfTwoLimitsBinds) {
  options.memory_limit = 256 * kMiB;
  start();
  allocator->set_limit(128 * kMiB);
  EXPECT_EQ(refusal_of(192 * kMiB), Cause::limit);
  allocator->set_limit(kGiB);
  EXPECT_EQ(refusal_of(192 * kMiB), std::nullopt);
  allocator->set_limit(0);
  EXPECT_EQ(refusal_of(320 * kMiB), Cause::limit);
}

TEST_P(Reserve, OutlastsWarmupAndEmptyCacheSoANeighbourCannotTakeIt) {
  start(16 * kGiB);
  allocator->reserve(8 * kGiB);
  release(use(6 * kGiB));
  allocator->set_warmup(false);
  allocator->empty_cache();
  EXPECT_EQ(held(), 8 * kGiB);
  ASSERT_TRUE(device->set_neighbour_bytes(16 * kGiB - held()));

  release(use(8 * kGiB));

  allocator->reserve(0);
  allocator->empty_cache();
  EXPECT_EQ(held(), 0U);
}

TEST_P(Reserve, ServesAnySizeOnAnyStream) {
  options.initial_reserve = 512 * kMiB;
  start(kGiB);
  ASSERT_TRUE(device->set_neighbour_bytes(512 * kMiB));
  Stream stream = device->create_stream();
  release(use_many(1000, 256 * 1024));
  release(use_many(3, 128 * kMiB, stream));
  release(use(512 * kMiB));
  EXPECT_EQ(stats().reserved, 512 * kMiB);
}

TEST_P(Reserve, ThatCannotBeMetFailsAtTheStartAndHoldsNothing) {
  options.initial_reserve = 20 * kGiB;
  EXPECT_THROW(start(16 * kGiB), OutOfMemory);
  EXPECT_EQ(held(), 0U);
}

TEST_P(Reserve, ThatCannotBeMetLeavesTheOneBefore) {
  start(kGiB);
  allocator->reserve(256 * kMiB);
  ASSERT_TRUE(device->set_neighbour_bytes(512 * kMiB));
  EXPECT_THROW(allocator->reserve(768 * kMiB), OutOfMemory);
  EXPECT_EQ(stats().reserve_floor, 256 * kMiB);
  EXPECT_EQ(held(), 256 * kMiB);
}

TEST_P(Reserve, CannotExceedTheQuota) {
  options.memory_limit = 256 * kMiB;
  start();
  EXPECT_THROW(allocator->reserve(512 * kMiB), OutOfMemory);
  EXPECT_EQ(held(), 0U);
}

TEST_P(Reserve, AsAFractionLeavesOutWhatOthersUse) {
  options.initial_reserve_fraction = 0.75;
  make_device(4 * kGiB);
  ASSERT_TRUE(device->set_neighbour_bytes(kGiB));
  allocator.emplace(device, options);
  EXPECT_EQ(held(), 2 * kGiB);
  EXPECT_EQ(refusal_of(3 * kGiB), std::nullopt) << "the fraction is no limit";
}

TEST_P(Headroom, LeavesOtherLibrariesRoomAndTrimmingGivesThemMore) {
  options.headroom = 512 * kMiB;
  start(8 * kGiB);
  void* kept = use(64 * kMiB);
  const std::vector<void*> blocks = use_many((8 * kGiB - 512 * kMiB) / (64 * kMiB) - 1, 64 * kMiB);
  EXPECT_EQ(refusal_of(64 * kMiB), Cause::headroom);
  EXPECT_EQ(allocator->memory_info().free, 0U);
  release(blocks);
  EXPECT_TRUE(device->set_neighbour_bytes(256 * kMiB));

  allocator->empty_cache(2560 * kMiB);

  EXPECT_EQ(held(), 2560 * kMiB);
  EXPECT_TRUE(device->set_neighbour_bytes(256 * kMiB + 2 * kGiB));
  EXPECT_TRUE(device->is_backed(kept, 64 * kMiB));
}

TEST_F(Rig, AShortageAtAGrantIsRecoveredFromAsAnyOther) {
  start();
  const PoolId pool = allocator->create_pool();
  allocator->begin_capture(pool, nullptr);
  release(use(kGiB));
  allocator->end_capture(pool);
  allocator->release_pool(pool);
  device->inject({.call = Call::grant_access,
                  .nth = 2,
                  .times = SimulatedDevice::Failure::kSticky,
                  .code = DeviceStatus::Code::out_of_memory});
  // The driver has room again once the idle pool has gone.
  device->set_hook([&](Call call) {
    if (call == Call::free) device->clear_failures();
  });
  release(use(100 * kMiB));
  EXPECT_GT(device->injected_failures(), 0U);
  EXPECT_LT(held(), kGiB);
  allocator->check_invariants();
}

TEST_F(Rig, AWakeThatRunsShortAtAGrantIsOutOfMemoryAndCanBeRepeated) {
  start();
  void* const block = use(100 * kMiB);
  allocator->sleep();
  device->inject({.call = Call::grant_access,
                  .times = SimulatedDevice::Failure::kSticky,
                  .code = DeviceStatus::Code::out_of_memory});
  EXPECT_THROW(allocator->wake(), OutOfMemory);
  EXPECT_EQ(held(), 0U);
  device->clear_failures();
  allocator->wake();
  EXPECT_TRUE(device->is_backed(block, 100 * kMiB));
}

}  // namespace
}  // namespace warmalloc::safety
