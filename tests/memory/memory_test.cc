// Extents, transactions, and the checkers of the structures beneath the strategies.
#include "memory/memory.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "memory/transaction.h"
#include "strategy/chunk_arena.h"
#include "strategy/mapped/remap.h"
#include "warmalloc/errors.h"
#include "warmalloc/simulated_device.h"

namespace warmalloc::internal {
namespace {

TEST(ExtentStates, AllowExactlyTheseTransitions) {
  using S = ExtentState;
  using E = ExtentEvent;
  const std::map<std::pair<S, E>, S> allowed = {
      {{S::absent, E::created}, S::spare},     {{S::spare, E::mapped}, S::mapping},
      {{S::spare, E::released}, S::absent},    {{S::mapping, E::opened}, S::mapped},
      {{S::mapping, E::unmapped}, S::spare},   {{S::mapping, E::doubted}, S::lost},
      {{S::mapped, E::claimed}, S::unmapping}, {{S::unmapping, E::restored}, S::mapped},
      {{S::unmapping, E::unmapped}, S::spare}, {{S::lost, E::claimed}, S::unmapping}};
  for (const S state : {S::absent, S::spare, S::mapping, S::mapped, S::unmapping, S::lost}) {
    for (const E event :
         {E::created, E::mapped, E::opened, E::claimed, E::restored, E::unmapped, E::released, E::doubted}) {
      const auto found = allowed.find({state, event});
      EXPECT_EQ(transition(state, event), found != allowed.end() ? std::optional(found->second) : std::nullopt);
    }
  }
}

class MemoryTest : public testing::Test {
 protected:
  MemoryTest() {
    const std::unique_ptr<Work> work = add_range_for(context, heap, kGiB);
    work->run();
    work->settle();
    base = heap.ranges().front().range.begin;
  }

  void TearDown() override { EXPECT_THAT(device.violations(), testing::IsEmpty()); }

  Range mebibytes(std::size_t begin, std::size_t end) const { return {base + begin * kMiB, base + end * kMiB}; }

  Block* map(std::size_t size) {
    Block* gap = heap.gaps().best_fit(size);
    Remap remap(context);
    remap.claim(heap, {.range = {gap->address, gap->address + size}, .first = gap},
                {.origin = base, .unit = 16 * kMiB, .fill = 16 * kMiB});
    remap.back(Tier::device, std::identity());
    remap.run();
    Block* block = remap.settle().block;
    block->state = Block::State::allocated;
    return block;
  }

  static Refusal perform(Transaction& transaction) {
    transaction.run();
    transaction.settle();
    return transaction.outcome();
  }

  SimulatedDevice device;
  Context context{device, {}};
  Memory& memory = context.memory;
  ChunkArena arena{context, context.streams.default_stream()};
  Heap heap{context, arena, Heap::Family::large};
  Address base = 0;
};

TEST_F(MemoryTest, AnExtentMayMoveToWhereAnotherOfTheSameTransactionWas) {
  const auto back = [&](const std::vector<Range>& vacated, const std::vector<Range>& places) {
    Transaction transaction(memory);
    for (const Range place : vacated) transaction.vacate(place);
    transaction.back(places, Tier::device);
    EXPECT_EQ(perform(transaction), std::nullopt);
  };
  back({}, {mebibytes(0, 2), mebibytes(2, 6)});
  back({mebibytes(0, 2), mebibytes(2, 6)}, {mebibytes(2, 4)});
  EXPECT_EQ(memory.pages.missing(mebibytes(2, 4)), 0U);
  EXPECT_EQ(memory.pages.check(), 2 * kMiB);
}

TEST_F(MemoryTest, AMoveReusesTheExtentThatItVacates) {
  map(32 * kMiB);
  const Device::ExtentHandle handle = memory.pages.at(mebibytes(16, 32)).handle;
  Transaction move(memory);
  move.vacate(mebibytes(16, 32));
  move.back(std::vector{mebibytes(64, 80)}, Tier::device);
  EXPECT_EQ(perform(move), std::nullopt);
  EXPECT_EQ(memory.pages.at(mebibytes(64, 80)).handle, handle);
  EXPECT_EQ(memory.quota.reserved().peak(), 32 * kMiB);
}

TEST_F(MemoryTest, ATransactionThatIsNotRunChangesNothing) {
  map(32 * kMiB);
  const std::size_t room = memory.quota.room();
  Transaction move(memory);
  move.vacate(mebibytes(16, 32));
  move.back(std::vector{mebibytes(64, 80), mebibytes(80, 128)}, Tier::device);
  EXPECT_EQ(memory.quota.room(), room - 48 * kMiB);
  move.settle();
  EXPECT_EQ(memory.quota.room(), room);
  EXPECT_EQ(memory.pages.at(mebibytes(16, 32)).state, ExtentState::mapped);
}

TEST_F(MemoryTest, TwoTransactionsCannotBothHaveTheLastRoomUnderALimit) {
  memory.quota.set_limit(48 * kMiB);
  Transaction first(memory);
  Transaction second(memory);
  first.back(std::vector{mebibytes(0, 32)}, Tier::device);
  second.back(std::vector{mebibytes(64, 96)}, Tier::device);
  EXPECT_EQ(perform(second), Shortage::limit);
  EXPECT_EQ(perform(first), std::nullopt);
}

TEST_F(MemoryTest, BestFitDoesNotGoByWhatIsMapped) {
  Block* narrow = map(32 * kMiB);
  map(16 * kMiB);
  Block* wide = map(64 * kMiB);
  map(16 * kMiB);
  Block* gap = heap.put(narrow, Tick{});
  heap.put(wide, Tick{});
  Remap remap(context);
  remap.evict(heap, std::vector{gap}, {.bytes = SIZE_MAX});
  remap.release();
  remap.run();
  remap.settle();

  EXPECT_EQ(heap.gaps().best_fit(8 * kMiB)->address, base);
  EXPECT_EQ(heap.take(8 * kMiB), nullptr);
  EXPECT_EQ(heap.take_backed(8 * kMiB)->address, base + 48 * kMiB);
}

TEST_F(MemoryTest, OnlyTheGapsThatHaveChangedAreExaminedAgain) {
  std::vector<Block*> blocks(2000);
  for (Block*& block : blocks)
    block = context.blocks.make(&arena, &heap, (&block - blocks.data()) * kMiB, kMiB, Block::State::free);
  Gaps gaps;
  std::size_t examined = 0;
  for (Block* block : blocks) {
    gaps.insert(block);
    const auto is_the_newest = [&](const Block* gap) { return ++examined > 0 && gap == block; };
    EXPECT_THAT(gaps.select(&heap, is_the_newest), testing::ElementsAre(block));
  }
  EXPECT_LE(examined, 2 * blocks.size());
}

TEST_F(MemoryTest, APinnedExtentIsNotIdle) {
  heap.put(map(32 * kMiB), Tick{});
  memory.pages.set_held(mebibytes(3, 4), true);
  Remap remap(context);
  EXPECT_EQ(remap.evict(heap, heap.idle_gaps(), {.bytes = SIZE_MAX}), 16 * kMiB);
  remap.settle();
}

TEST_F(MemoryTest, TheMemorysCheckerFindsAnExtentThatIsNotOnTheBooks) {
  map(32 * kMiB);
  memory.check();
  memory.quota.reserved().subtract(kMiB);
  EXPECT_THROW(memory.check(), Error);
}

TEST_F(MemoryTest, TheHeapsCheckerFindsBlocksThatOverlapOrAreNotIndexed) {
  Block* block = map(20 * kMiB);
  heap.check();
  block->size += kMiB;
  EXPECT_THROW(heap.check(), Error);
  block->size -= kMiB;
  block->state = Block::State::free;
  EXPECT_THROW(heap.check(), Error);
}

TEST_F(MemoryTest, TheChunkArenasCheckerFindsAFreeBlockThatIsNotIndexed) {
  const Answer answer = arena.grow(kMiB, {});
  answer.work->run();
  Block* block = answer.work->settle().block;
  block->state = Block::State::allocated;
  arena.check();
  block->state = Block::State::free;
  EXPECT_THROW(arena.check(), Error);
}

TEST_F(MemoryTest, TheStreamsCheckersFindAClockThatRunsAheadAndALostPendingBlock) {
  Block* block = map(kMiB);
  const auto other = context.streams.identify(device.create_stream()).timeline;
  context.pending.add_use(block, other);
  context.pending.hold(block);
  context.streams.check();
  context.pending.check();
  other->done = after(other->now);
  block->state = Block::State::allocated;
  EXPECT_THROW(context.streams.check(), Error);
  EXPECT_THROW(context.pending.check(), Error);
}

}  // namespace
}  // namespace warmalloc::internal
