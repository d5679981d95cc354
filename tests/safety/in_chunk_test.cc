// Requests that ask for a plain chunk, beside those that get mapped memory.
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
    release(plain);
    EXPECT_TRUE(is_mapped(allocator->allocate({.bytes = 64 * kMiB, .pool = pool})));
    EXPECT_EQ(in_chunk(64 * kMiB, pool), plain);
  }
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
