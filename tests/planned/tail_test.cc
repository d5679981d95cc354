// Some kernels read a little past their operand, into its *tail*, and under expandable segments they meet memory there.
#include <algorithm>
#include <map>
#include <random>
#include <vector>

#include "safety/rig.h"

namespace warmalloc::safety {
namespace {

constexpr std::size_t kPast = 4096;

using Tail = Rig;

// Expandable segments have memory up to the end of the furthest 20 MiB that any block has reached.
TEST_F(Tail, HasMemoryWhereverItWouldUnderExpandableSegments) {
  constexpr std::size_t kHandle = 20 * kMiB;
  start();
  std::map<char*, std::size_t> live;
  char* origin = nullptr;
  std::size_t reached = 0;
  std::size_t exposed = 0;
  const auto take = [&](std::size_t mebibytes) {
    char* const block = static_cast<char*>(use(mebibytes * kMiB));
    if (origin == nullptr) origin = block;
    live[block] = mebibytes * kMiB;
    reached = std::max(reached, (block - origin + mebibytes * kMiB + kHandle - 1) / kHandle * kHandle);
    for (const auto& [begin, size] : live) {
      if (begin + size + kPast <= origin + reached && !device->is_backed(begin + size, kPast)) ++exposed;
    }
    return block;
  };
  const auto drop = [&](char* block) {
    live.erase(block);
    release(block);
  };
  for (const std::size_t weights : {512, 16, 512, 512, 64}) take(weights);
  for (int step = 0; step < 12; ++step) {
    std::vector<char*> activations;
    for (std::size_t layer = 0; layer < 24; ++layer) {
      char* const scratch = take(80 + 2 * layer);
      activations.push_back(take(96));
      drop(scratch);
    }
    drop(take(1280));
    for (char* const block : activations) drop(block);
  }
  EXPECT_GT(stats().pages_moved, 0U);
  EXPECT_EQ(stats().phase, Phase::planned);
  EXPECT_EQ(exposed, 0U);
}

TEST_F(Tail, DoesNotPinTheExtentOfAHugeNeighbour) {
  start();
  char* const kept = static_cast<char*>(use(512 * kMiB));
  void* const neighbour = use(kGiB);
  use(512 * kMiB);
  release(neighbour);
  use(2 * kGiB);
  EXPECT_LT(held(), 3 * kGiB + 64 * kMiB);
  EXPECT_TRUE(device->is_backed(kept + 512 * kMiB, kPast));
}

TEST_F(Tail, FollowsAGraphsBlocksToo) {
  start();
  const BlockRequest request{.bytes = 8 * kMiB, .pool = allocator->create_pool(PoolKind::graph)};
  for (int count = 0; count < 4; ++count) {
    EXPECT_TRUE(device->is_backed(allocator->allocate(request), request.bytes + kPast));
  }
}

TEST_F(Tail, FollowsEachSmallBlock) {
  start();
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int count = 0; count < 3000; ++count) {
    const std::size_t size = std::size_t{512} << (random() % 12);
    ASSERT_TRUE(device->is_backed(use(size), size + kPast)) << count;
  }
}

TEST_F(Tail, OutlastsEmptyCacheAndSleep) {
  start();
  char* const kept = static_cast<char*>(use(512 * kMiB));
  release(use(kGiB));
  const std::uint64_t moved = stats().pages_moved;
  allocator->empty_cache();
  EXPECT_TRUE(device->is_backed(kept + 512 * kMiB, kPast));
  EXPECT_EQ(held(), 512 * kMiB + kTailPage);
  EXPECT_EQ(stats().pages_moved, moved);

  use(64 * kMiB);
  char* const last = static_cast<char*>(use(6 * kMiB));
  allocator->sleep();
  EXPECT_EQ(held(), 0U);
  allocator->wake();
  EXPECT_TRUE(device->is_backed(last + 6 * kMiB, kPast));
}

TEST_F(Tail, OutlastsEmptyCacheBesideAReserve) {
  for (const std::size_t reserve : {64 * kMiB, kGiB}) {
    start();
    char* const kept = static_cast<char*>(use(512 * kMiB));
    release(use(kGiB));
    allocator->reserve(reserve);
    allocator->empty_cache();
    EXPECT_TRUE(device->is_backed(kept + 512 * kMiB, kPast));
    EXPECT_EQ(held(), std::max(reserve, 512 * kMiB + kTailPage));
  }
}

TEST_F(Tail, DoesNotHoldUpEmptyCacheAtTheLimit) {
  start();
  use(512 * kMiB);
  release(use(kGiB));
  allocator->reserve(64 * kMiB);
  allocator->set_limit(held());
  allocator->empty_cache();
  EXPECT_EQ(held(), 512 * kMiB);
}

TEST_F(Tail, OutlastsItsPool) {
  start();
  const PoolId pool = allocator->create_pool(PoolKind::graph);
  void* const output = allocator->allocate({.bytes = 64 * kMiB, .pool = pool});
  allocator->release_pool(pool);
  const PoolId next = allocator->create_pool(PoolKind::graph);
  allocator->begin_capture(next, device->create_stream());
  allocator->end_capture(next);
  EXPECT_TRUE(device->is_backed(output, 64 * kMiB + kPast));
}

TEST_F(Tail, OutlastsEmptyCacheAtTheEndOfACellBelowOtherBlocks) {
  start();
  use(128 * kMiB);
  void* const hole = use(46 * kMiB);
  use(42 * kMiB);
  release(hole);
  void* const block = use(32 * kMiB);
  allocator->empty_cache();
  allocator->sleep();
  allocator->wake();
  EXPECT_TRUE(device->is_backed(block, 32 * kMiB + kPast));
}

TEST_F(Tail, HasMemoryWhereABlockLayThatOutlivedAnEmptiedCache) {
  for (const bool by_sleep : {false, true}) {
    start();
    void* const survivor = use(kGiB);
    if (by_sleep) {
      allocator->sleep();
      allocator->wake();
    } else {
      allocator->empty_cache();
    }
    release(survivor);
    for (int count = 0; count < 10; ++count) EXPECT_TRUE(device->is_backed(use(40 * kMiB), 40 * kMiB + kPast));
  }
}

TEST_F(Tail, NeverKeepsAJobFromFitting) {
  for (const std::size_t size : {64 * kMiB, 512 * kMiB}) {
    start(8 * size);
    const std::vector<void*> blocks = use_many(8, size);
    for (std::size_t index = 0; index < blocks.size(); index += 2) release(blocks[index]);
    EXPECT_FALSE(refusal_of(4 * size, device->create_stream()));
  }
}

}  // namespace
}  // namespace warmalloc::safety
