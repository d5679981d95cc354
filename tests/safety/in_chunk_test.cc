// Requests that ask for a plain chunk, beside those that get mapped memory.
#include <array>
#include <utility>
#include <vector>

#include "safety/rig.h"

namespace warmalloc::safety {
namespace {

class InChunk : public Rig {
 protected:
  void* in_chunk(std::size_t bytes, PoolId pool = PoolId::none) {
    return allocator->allocate({.bytes = bytes, .pool = pool, .in_chunk = true});
  }
  bool is_mapped(const void* block) const { return device->page_at(block).has_value(); }
};

TEST_F(InChunk, HoldsForOneRequestInAGraphPoolAndOutside) {
  start();
  for (const PoolId pool : {PoolId::none, allocator->create_pool(PoolKind::graph)}) {
    release(allocator->allocate({.bytes = 64 * kMiB, .pool = pool}));
    void* const plain = in_chunk(64 * kMiB, pool);
    EXPECT_FALSE(is_mapped(plain));
    EXPECT_TRUE(is_mapped(allocator->allocate({.bytes = 64 * kMiB, .pool = pool})));
    release(plain);
    EXPECT_EQ(in_chunk(64 * kMiB, pool), plain);
  }
}

TEST_F(InChunk, CompetesWithMappedGapsByBestFit) {
  start();
  for (const PoolId pool : {PoolId::none, allocator->create_pool(PoolKind::graph)}) {
    const auto request = [&](std::size_t mib) { return allocator->allocate({.bytes = mib * kMiB, .pool = pool}); };
    const std::vector<void*> blocks{request(50), request(10), request(200), request(10), request(70)};
    release({blocks[0], blocks[2], blocks[4]});
    void* const chunk = in_chunk(100 * kMiB, pool);
    release(chunk);
    // The gap at the top can grow, so it counts as the largest.
    for (const auto& [mib, place] : {std::pair(40U, blocks[0]), {60U, chunk}, {150U, blocks[2]}}) {
      void* const block = request(mib);
      EXPECT_EQ(block, place) << mib;
      release(block);
    }
  }
}

TEST_F(InChunk, IsForgottenOnceItsArenaHasBeenClosed) {
  start();
  release(in_chunk(kGiB));
  allocator->empty_cache();
  for (int stream = 0; stream < 40; ++stream) use(2 * kMiB, device->create_stream());  // Enough for a sweep.
  EXPECT_TRUE(is_mapped(use(kGiB)));
}

TEST_F(InChunk, LeavesItsRoomToOtherRequestsInAShortage) {
  start(16 * kGiB);
  release(in_chunk(12 * kGiB));
  in_chunk(2 * kMiB);
  EXPECT_FALSE(refusal_of(8 * kGiB));
}

TEST_F(InChunk, LeavesItsRoomToOtherRequestsBeforeTheyTakeNewMemory) {
  start();
  for (const PoolId pool : {PoolId::none, allocator->create_pool(PoolKind::graph)}) {
    release(in_chunk(3 * kGiB, pool));
    const std::size_t before = held();
    release(allocator->allocate({.bytes = 2 * kGiB, .pool = pool}));
    EXPECT_EQ(held(), before);
  }
}

// A stream's arena also passes over a request in order to review its history, and not only when it lacks memory.
TEST_F(InChunk, IsNotPinnedByRequestsThatHaveMappedRoom) {
  start(8 * kGiB);
  void* const room = use(200 * kMiB);
  use(500 * kMiB);
  release(room);
  release(in_chunk(4 * kGiB));
  void* last = use(8 * kMiB);
  for (int request = 0; request < 300; ++request) {
    release(std::exchange(last, use(8 * kMiB)));
    ASSERT_TRUE(is_mapped(last)) << request;
  }
  EXPECT_FALSE(refusal_of(5 * kGiB));
}

TEST_F(InChunk, ServesItsPartOfARepeatingStepWhileTheRestIsPlanned) {
  for (const std::size_t chunk : {kGiB, 2 * kGiB}) {
    start();
    release(in_chunk(chunk));
    std::size_t after_first_steps = 0;
    for (int step = 0; step < 100; ++step) {
      std::array<std::vector<void*>, 2> halves;
      std::size_t count = 0;
      for (const std::size_t mib : {300U, 20U, 700U, 40U, 900U, 5U, 201U, 1000U}) {
        halves.at(count++ % 2).push_back(use(mib * kMiB));
      }
      release(halves[0]);
      for (const std::size_t mib : {800U, 600U, 30U}) halves[1].push_back(use(mib * kMiB));
      release(halves[1]);
      if (step == 2) after_first_steps = held();
    }
    EXPECT_LE(held(), after_first_steps) << chunk;
  }
}

TEST_F(InChunk, LeavesItsRoomToAnyTagRatherThanLetItRunOut) {
  for (const auto& [owner, asker] : {std::pair("a", "a"), {"a", "b"}, {"a", "default"}, {"default", "a"}}) {
    for (const bool asks_for_chunk : {false, true}) {
      start(8 * kGiB);
      {
        const TagScope tag(*allocator, owner);
        release(in_chunk(5 * kGiB));
        in_chunk(100 * kMiB);
      }
      const TagScope tag(*allocator, asker);
      EXPECT_FALSE(is_mapped(allocator->allocate({.bytes = 4 * kGiB, .in_chunk = asks_for_chunk})));
    }
  }
}

TEST_F(InChunk, KeepsNoTaggedBlockFromSleeping) {
  start(8 * kGiB);
  const TagScope tag(*allocator, "weights");
  release(in_chunk(5 * kGiB));
  use(2 * kGiB);
  use(2 * kGiB);
  EXPECT_THAT(allocator->sleep().unreleased, testing::IsEmpty());
  EXPECT_EQ(held(), 0U);
}

TEST_F(InChunk, IsRefusedWhereOnlyMappedMemoryIsLeft) {
  start(8 * kGiB);
  allocator->reserve(7 * kGiB);
  const PoolId pool = allocator->create_pool(PoolKind::graph);
  allocator->begin_capture(pool, device->create_stream());
  EXPECT_THROW(in_chunk(2 * kGiB, pool), OutOfMemory);
  allocator->end_capture(pool);
}

TEST_F(InChunk, TakesTurnsWithMappedMemoryWithoutTheDriver) {
  start(16 * kGiB);
  std::uint64_t calls = 0;
  for (int step = 0; step < 6; ++step) {
    calls = stats().driver_calls;
    release(use_many(10, kGiB));
    std::vector<void*> plain(10);
    for (void*& block : plain) block = in_chunk(kGiB);
    release(plain);
  }
  EXPECT_EQ(stats().driver_calls, calls);
}

TEST_F(InChunk, GoesBackAtEmptyCacheAndIsReportedByASleep) {
  start();
  release(in_chunk(kGiB));
  allocator->empty_cache();
  EXPECT_EQ(held(), 0U);

  in_chunk(kGiB);
  const SleepReport report = allocator->sleep();
  ASSERT_EQ(report.unreleased.size(), 1U);
  EXPECT_EQ(report.unreleased[0].cause, Unreleased::Cause::chunk_pool);
  EXPECT_EQ(report.unreleased[0].size, kGiB);
}

TEST_F(InChunk, NeverOverflowsToTheHost) {
  options.memory_scaling = 2;
  start(kGiB);
  use(768 * kMiB);
  EXPECT_THROW(in_chunk(512 * kMiB), OutOfMemory);
  EXPECT_EQ(stats().max_on_host, 0U);
}

}  // namespace
}  // namespace warmalloc::safety
