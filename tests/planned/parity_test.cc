// Jobs that must be no worse off than under expandable segments: blocks that stay, extents that could pin, and
// refusals.
#include <string>
#include <utility>
#include <vector>

#include "safety/rig.h"
#include "warmalloc/replay.h"

namespace warmalloc::safety {
namespace {

class Parity : public Rig {
 protected:
  std::size_t handles_under(std::size_t bytes) {
    const auto block = reinterpret_cast<std::uintptr_t>(use(bytes));
    // A new observer is told of every extent that is mapped.
    const auto count = std::make_shared<std::size_t>();
    allocator->add_observer([=](const MemoryEvent& event) {
      const bool is_beneath = event.address < block + bytes && block < event.address + event.size;
      if (event.kind == MemoryEvent::Kind::mapped && is_beneath) ++*count;
    });
    return *count;
  }
};

class ParityWithOrWithoutMoves : public Parity, public testing::WithParamInterface<bool> {
 protected:
  ParityWithOrWithoutMoves() { options.page_moves = GetParam(); }
};

INSTANTIATE_TEST_SUITE_P(, ParityWithOrWithoutMoves, testing::Bool());

// In one, each layer turns a list of activations into the next list. The other keeps each batch's features.
TEST_P(ParityWithOrWithoutMoves, JobsWhoseBlocksStayNeedNoMoreThanUnderExpandableSegments) {
  for (const std::string name : {"calibration_by_layer", "kept_features"}) {
    SCOPED_TRACE(name);
    const Trace trace = read_trace(WARMALLOC_TRACES_DIR "/" + name + ".csv.gz");
    ReplaySettings settings{.lag = ReplaySettings::kUsualLag, .call_set_warmup = false};
    const ReplayResult theirs = replay_pytorch(trace, PyTorchPolicy::expandable_segments, settings);
    const ReplayResult ours = replay(trace, options, settings);
    EXPECT_LE(ours.peak_reserved, theirs.peak_reserved + 24 * kMiB);
    EXPECT_LE(ours.work.seconds, 2 * theirs.work.seconds + 0.1);

    settings.capacity = theirs.peak_reserved;
    while (replay_pytorch(trace, PyTorchPolicy::expandable_segments, settings).completed)
      settings.capacity -= 40 * kMiB;
    settings.capacity += 40 * kMiB;
    EXPECT_TRUE(replay(trace, options, settings).completed);
  }
}

TEST_P(ParityWithOrWithoutMoves, IdleMemoryBetweenLiveBlocksServesALargerRequestInAShortage) {
  start(8 * kGiB);
  std::vector<void*> dropped;
  for (int index = 0; index < 19; ++index) {
    dropped.push_back(use(200 * kMiB));
    use(200 * kMiB);
  }
  release(dropped);
  EXPECT_EQ(refusal_of(4 * kGiB), std::nullopt);
}

// Both jobs have fixed shapes, and replace their preconditioners every few steps, which puts blocks in the plan's way.
TEST_F(Parity, APlanThatTheJobKeepsDisturbingCostsOnlySoMuch) {
  const ReplaySettings settings{.lag = ReplaySettings::kUsualLag, .call_set_warmup = false};
  const Trace brief = read_trace(WARMALLOC_TRACES_DIR "/preconditioners.csv.gz");
  const std::size_t theirs = replay_pytorch(brief, PyTorchPolicy::expandable_segments, settings).peak_reserved;
  EXPECT_LE(replay(brief, options, settings).peak_reserved, theirs + theirs / 8);

  const ReplayResult lasting =
      replay(read_trace(WARMALLOC_TRACES_DIR "/preconditioners_for_long.csv.gz"), {}, settings);
  ASSERT_GE(lasting.steps.size(), 1000U);
  double late_seconds = 0;
  for (std::size_t step = 500; step < 1000; ++step) late_seconds += lasting.steps[step].work.seconds;
  EXPECT_LT(late_seconds, lasting.work.seconds / 10);
}

TEST_F(Parity, WeightsThatAreReplacedByLargerCopiesLeaveNothingPinned) {
  start();
  std::vector<std::pair<void*, std::size_t>> weights;
  for (int index = 0; index < 48; ++index) {
    const std::size_t size = (index % 2 == 0 ? 270 : 530) * kMiB;
    weights.emplace_back(use(size), size);
  }
  for (const auto& [weight, size] : weights) {
    use(size + 2 * kMiB);
    release(weight);
  }
  allocator->empty_cache();
  EXPECT_LE(stats().reserved, stats().allocated + stats().allocated / 1000);
}

TEST_F(Parity, WhatFitsWithoutASleepFitsAfterOne) {
  for (const bool sleeps : {false, true}) {
    start();
    const std::vector<void*> blocks = use_many(1200, 56 * kMiB);
    if (sleeps) {
      allocator->sleep();
      allocator->wake();
    }
    for (std::size_t index = 1; index < blocks.size(); index += 2) release(blocks[index]);
    EXPECT_EQ(refusal_of(36 * kGiB), std::nullopt) << sleeps;
  }
}

TEST_F(Parity, AHugeBlockThatTakesNewMemoryLiesOnOneHandle) {
  start();
  for (const std::size_t size : {48, 32, 224, 113}) use(size * kMiB + 512);
  for (int index = 0; index < 4; ++index) EXPECT_EQ(handles_under(3 * kGiB / 2 + 4096), 1U);
  // As a server sizes its cache: a trial run, empty_cache, and then all the rest.
  release({use(kGiB), use(300 * kMiB), use(30 * kMiB)});
  release(use_many(8, 100 * kMiB));
  allocator->empty_cache();
  for (int index = 0; index < 4; ++index) EXPECT_EQ(handles_under(3 * kGiB / 2), 1U);
  const TagScope tag(*allocator, "cache");
  EXPECT_EQ(handles_under(3 * kGiB / 2), 1U);
}

TEST_F(Parity, ASmallerBlockDoesNotPinTheExtentOfAHugeOne) {
  start();
  release(use(4 * kGiB));
  use(2 * kMiB);
  allocator->empty_cache();
  EXPECT_EQ(held(), 20 * kMiB);
}

TEST_F(Parity, ThePaddingBelowAHugeBlockDoesNotPinItsNeighboursExtent) {
  start();
  void* lower = use(301 * kMiB);
  use(301 * kMiB);
  release(lower);
  allocator->empty_cache();
  EXPECT_EQ(held(), 302 * kMiB);
}

TEST_F(Parity, PermanentStreamsThatTakeTurnsSettleInTheMemoryOfOne) {
  config.lagging = false;
  start();
  std::vector<Stream> streams(32);
  for (Stream& stream : streams) allocator->declare_permanent_stream(stream = device->create_stream());
  const auto call_each = [&] {
    for (Stream stream : streams) {
      std::vector<void*> blocks(16);
      for (void*& block : blocks) block = use(100 * kMiB, stream);
      release(blocks);
    }
  };
  for (int round = 0; round < 7; ++round) call_each();
  const std::uint64_t calls = stats().driver_calls;
  call_each();
  EXPECT_EQ(stats().driver_calls, calls);
  EXPECT_LE(stats().max_reserved, 1700 * kMiB);
}

// Once a heap has filled most of its first range, what is left at the top is smaller than the gaps below.
TEST_F(Parity, TheTopOfARangeIsNoBetterFitThanALargerGap) {
  start();
  const std::vector<void*> blocks = use_many(100, kMiB);
  use(kMiB);
  release(blocks);
  allocator->set_warmup(false);
  const std::size_t before = held();
  use_many(100, kMiB - 4096);
  EXPECT_EQ(held(), before);
}

TEST_F(Parity, AHugeBlockThatComesAndGoesKeepsItsExtent) {
  start();
  use(7 * kMiB);
  release(use(kGiB + 512));
  const std::uint64_t calls = stats().driver_calls;
  for (int index = 0; index < 5; ++index) release(use(kGiB + 512));
  EXPECT_EQ(stats().driver_calls, calls);
}

TEST_F(Parity, ARefusedRequestSetsNoPeakAndCostsFewCalls) {
  for (const bool page_moves : {true, false}) {
    options.page_moves = page_moves;
    start();
    use(10 * kGiB);
    Device::Address others = 0;
    ASSERT_TRUE(device->allocate(30 * kGiB, others).ok());
    const std::uint64_t calls = device->calls();
    EXPECT_EQ(refusal_of(45 * kGiB), Cause::device);
    EXPECT_EQ(stats().max_reserved, 10 * kGiB);
    EXPECT_LT(device->calls() - calls, 100U);
    EXPECT_TRUE(device->free(others).ok());
  }
}

TEST_F(Parity, AGraphThatWasCapturedOnAFullDeviceAndHasSleptLeavesNothingBehind) {
  config.lagging = false;
  start();
  Stream stream = device->create_stream();
  void* weights = allocator->allocate(70 * kGiB);
  release(allocator->allocate(allocator->memory_info().free));
  const PoolId pool = allocator->create_pool(PoolKind::graph);
  allocator->begin_capture(pool, stream);
  const std::vector blocks{allocator->allocate(512, stream), allocator->allocate(100 * kMiB, stream)};
  allocator->end_capture(pool);
  allocator->sleep();
  allocator->wake();
  release(weights);
  release(blocks);
  allocator->release_pool(pool);
  allocator->empty_cache();
  EXPECT_EQ(held(), 0U);
}

TEST_F(Parity, FinishedIdleMemoryServesAnyTag) {
  config.lagging = false;
  start();
  for (int index = 0; index < 10'000; ++index) {
    const TagScope tag(*allocator, "request " + std::to_string(index));
    release(use(4 * kMiB));
  }
  EXPECT_LE(stats().max_reserved, 64 * kMiB);
}

TEST_F(Parity, FinishedIdleMemoryServesATagOnAnyStream) {
  config.lagging = false;
  start();
  const TagScope tag(*allocator, "cache");
  for (int index = 0; index < 200; ++index) {
    Stream stream = device->create_stream();
    release(use(512 * kMiB, stream));
    device->destroy_stream(stream);
  }
  EXPECT_LE(stats().max_reserved, 576 * kMiB);
}

}  // namespace
}  // namespace warmalloc::safety
