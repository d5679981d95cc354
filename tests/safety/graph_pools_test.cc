// Pools of the kind `graph`.
#include <vector>

#include "safety/rig.h"

namespace warmalloc::safety {
namespace {

class GraphPool : public RigForEachStrategy {
 protected:
  void open(std::size_t capacity = 80 * kGiB) {
    start(capacity);
    stream = device->create_stream();
    pool = allocator->create_pool(PoolKind::graph);
  }

  // Returns the addresses of the graph's two blocks, which are free again.
  std::vector<void*> capture(std::size_t bytes) {
    allocator->begin_capture(pool, stream);
    device->begin_capture(stream);
    std::vector<void*> blocks = use_many(2, bytes, stream);
    release(blocks);
    device->end_capture(stream);
    allocator->end_capture(pool);
    return blocks;
  }

  Stream stream = nullptr;
  PoolId pool = PoolId::none;
};
WARMALLOC_FOR_EACH_STRATEGY(GraphPool);

TEST_P(GraphPool, HoldsGraphsOfAscendingSizesInTheRoomOfTheLargest) {
  open();
  for (std::size_t batch = 1; batch <= 12; ++batch) capture(batch * 50 * kMiB);
  EXPECT_EQ(held(), 1200 * kMiB);
  EXPECT_EQ(stats().allocated, 0U);
}

TEST_P(GraphPool, IsMadeOfChunksIfTheFlagSaysSo) {
  options.graph_pools = GraphPools::chunks;
  open();
  capture(50 * kMiB);
  EXPECT_EQ(device->usage().chunks, 2U);
  EXPECT_EQ(device->usage().pages, 0U);
}

// NCCL is left free to register memory under these options.
TEST_P(GraphPool, OfChunksLeavesOnlyPlannedToMapMemoryUnderATag) {
  options.graph_pools = GraphPools::chunks;
  open();
  allocator->begin_tag("weights");
  use(50 * kMiB);
  capture(50 * kMiB);
  EXPECT_EQ(device->calls(Call::map_extent) > 0, is_planned());
}

TEST_P(GraphPool, KeepsItsIdleMemoryUntilItIsReleasedAndEveryLaunchHasFinished) {
  open(2 * kGiB);
  void* block = capture(600 * kMiB).front();
  EXPECT_EQ(refusal_of(kGiB), Cause::device);
  EXPECT_TRUE(device->is_backed(block, 600 * kMiB));
  device->launch(device->create_stream(), block, 600 * kMiB);
  allocator->release_pool(pool);
  EXPECT_EQ(refusal_of(kGiB), std::nullopt);
}

class ReleasedPools : public GraphPool {
 protected:
  // Captures into a new pool of `kind`, and releases that.
  std::vector<void*> capture_and_release(std::size_t bytes, PoolKind kind = PoolKind::graph) {
    pool = allocator->create_pool(kind);
    const std::vector<void*> blocks = capture(bytes);
    if (kind == PoolKind::graph) device->launch(stream, blocks.front(), bytes);  // A replay that has not finished.
    allocator->release_pool(pool);
    return blocks;
  }
};
WARMALLOC_FOR_EACH_STRATEGY(ReleasedPools);

TEST_P(ReleasedPools, LeaveACaptureTheWholeDevice) {
  config.address_space = 64 * kGiB;
  for (const PoolKind kind : {PoolKind::graph, PoolKind::chunks}) {
    open(4 * kGiB);
    for (int graph = 0; graph < 100; ++graph) capture_and_release(graph % 2 == 0 ? 64 * kMiB : 2000 * kMiB, kind);
  }
}

TEST_P(ReleasedPools, StayBesideALivingGraphWhileThereIsRoom) {
  open();
  capture(kMiB);
  void* workspace = capture_and_release(kGiB).front();
  capture_and_release(kGiB);
  EXPECT_TRUE(device->is_backed(workspace, kGiB));
}

TEST_P(ReleasedPools, GoBesideALivingGraphOnceTheDeviceOrTheLimitIsGettingShort) {
  for (const bool has_limit : {false, true}) {
    options.memory_limit = has_limit ? 8 * kGiB : 0;
    open(has_limit ? 80 * kGiB : 8 * kGiB);
    capture(kMiB);
    for (int graph = 0; graph < 30; ++graph) capture_and_release(kGiB);
  }
}

TEST_P(ReleasedPools, GoBesideALivingGraphBeforeARefusedCaptureIsTriedAgain) {
  open(8 * kGiB);
  capture(kMiB);
  capture_and_release(kGiB);
  for (const bool is_refused : {true, false}) {
    pool = allocator->create_pool(PoolKind::graph);
    allocator->begin_capture(pool, stream);
    EXPECT_EQ(refusal_of(7 * kGiB, stream).has_value(), is_refused);
    allocator->release_pool(pool);
  }
}

TEST_P(ReleasedPools, StayIfTheCudaCaptureHasBegunAlready) {
  for (const bool joins : {false, true}) {
    open();
    capture_and_release(kGiB);
    pool = allocator->create_pool();
    device->begin_capture(stream);
    joins ? allocator->join_capture(pool, [](Stream) { return true; }) : allocator->begin_capture(pool, stream);
    EXPECT_EQ(held(), 2 * kGiB + kTailPage);
    device->end_capture(stream);
    allocator->end_capture(pool);
  }
}

TEST_P(GraphPool, CountsTowardsTheLimit) {
  options.memory_limit = kGiB;
  open();
  allocator->begin_routing(pool, [](Stream) { return true; });
  use(600 * kMiB);
  EXPECT_EQ(refusal_of(600 * kMiB), Cause::limit);
}

TEST_P(GraphPool, MakesABlockLiveAgainOnlyWhereItIsFree) {
  open();
  void* block = capture(8 * kMiB).back();
  EXPECT_EQ(allocator->allocate_at(pool, block, 8 * kMiB, stream), block);
  EXPECT_THROW((void)allocator->allocate_at(pool, block, kMiB, stream), Error);
  EXPECT_THROW((void)allocator->allocate_at(pool, &block, kMiB, stream), Error);
  allocator->trim_pool(pool);
  EXPECT_EQ(held(), 8 * kMiB + kTailPage);
}

// Ranks pair the chunks of a registered pool by their order, whatever addresses each driver has chosen.
TEST_F(Rig, APoolOfChunksReusesThemInTheOrderOfTheirCreation) {
  config.address_space = 256 * kMiB;
  options.strategy = Strategy::auto_growth;
  start();
  void* in_the_way = allocator->allocate(128 * kMiB);
  allocator->begin_routing(allocator->create_pool(), [](Stream) { return true; });
  std::vector<void*> blocks = use_many(2, 64 * kMiB);
  release(in_the_way);
  allocator->empty_cache();
  blocks.push_back(use(64 * kMiB));
  ASSERT_LT(blocks.back(), blocks.front());

  release(blocks);
  EXPECT_EQ(use_many(3, 64 * kMiB), blocks);
}

TEST_F(Rig, ANewChunkMayLieWhereAnotherThreadIsJustFreeingOne) {
  config.address_space = 256 * kMiB;
  options.strategy = Strategy::auto_growth;
  start();
  release(use_many(2, 128 * kMiB));
  void* block = nullptr;
  int frees = 0;
  device->set_hook([&](Call call) {
    if (call == Call::free && ++frees == 2) block = use(128 * kMiB);
  });
  allocator->empty_cache();
  allocator->check_invariants();
  ASSERT_EQ(allocator->chunks().size(), 1U);
  release(block);
}

TEST_F(Rig, ACaptureDrawsOnIdleCachedMemory) {
  config.lagging = false;
  start(2 * kGiB);
  release(use(2 * kGiB - 64 * kMiB));
  Stream stream = device->create_stream();
  const PoolId pool = allocator->create_pool(PoolKind::graph);
  allocator->begin_capture(pool, stream);
  device->begin_capture(stream);
  void* block = use(kGiB, stream);
  release(block);
  device->end_capture(stream);
  allocator->end_capture(pool);
  EXPECT_EQ(device->calls(Call::unmap_pages), 0U);

  allocator->empty_cache();
  EXPECT_TRUE(device->is_backed(block, kGiB));
  allocator->release_pool(pool);
  allocator->empty_cache();
  EXPECT_EQ(held(), 0U);
}

}  // namespace
}  // namespace warmalloc::safety
