// How `planned` shares memory between streams. The rig checks that each block is safe for the stream that gets it.
#include <array>
#include <cstdint>
#include <vector>

#include "safety/rig.h"

namespace warmalloc::safety {
namespace {

class Sharing : public Rig {
 protected:
  Stream permanent_stream() {
    Stream stream = device->create_stream();
    allocator->declare_permanent_stream(stream);
    return stream;
  }

  // As FSDP does: a side stream gathers each layer, which the default stream reads.
  void step(Stream side) {
    std::vector<void*> activations;
    for (std::size_t layer = 0; layer < 40; ++layer) {
      void* weights = use((100 - layer) * 4 * kMiB, side);
      device->wait_for_stream(nullptr, side);
      also_use_on(nullptr, weights, (100 - layer) * 4 * kMiB);
      activations.push_back(use(50 * kMiB));
      release(weights);
    }
    release(activations);
  }

  void expect_settled(Stream side) {
    for (int index = 0; index < 8; ++index) step(side);
    const Stats before = stats();
    for (int index = 0; index < 4; ++index) step(side);
    EXPECT_EQ(stats().driver_calls, before.driver_calls);
    EXPECT_EQ(stats().waits, before.waits);
    EXPECT_GT(stats().stream_waits, before.stream_waits);
    EXPECT_EQ(allocator->plans().size(), 1U);
    allocator->check_invariants();
  }
};

TEST_F(Sharing, FinishedMemoryServesAFreshStreamWithoutTheDriver) {
  config.lagging = false;
  start();
  const auto call = [&] {
    Stream stream = device->create_stream();
    for (int layer = 0; layer < 30; ++layer)
      release({use(64 * kMiB, stream), use(4096, stream), use(9 * kMiB, stream)});
  };
  for (int index = 0; index < 4; ++index) call();
  const std::uint64_t calls = stats().driver_calls;
  for (int index = 0; index < 100; ++index) call();
  EXPECT_EQ(stats().driver_calls, calls);
  EXPECT_LE(stats().max_reserved, 100 * kMiB);
}

TEST_F(Sharing, GrowsRatherThanWaitWhileThereIsRoom) {
  start();
  release(use(kGiB, permanent_stream()));
  use(kGiB);
  EXPECT_EQ(stats().waits + stats().stream_waits, 0U);
  EXPECT_EQ(held(), 2 * (kGiB + kTailPage));
}

TEST_F(Sharing, WaitsOnTheDeviceWhenMemoryIsShort) {
  start(kGiB + kGiB / 2);
  void* first = use(kGiB, permanent_stream());
  release(first);
  EXPECT_EQ(use(kGiB), first);
  EXPECT_EQ(stats().stream_waits, 1U);
  EXPECT_EQ(stats().waits, 0U);
}

TEST_F(Sharing, WaitsOnTheHostInsteadIfTheFlagOrTheDeviceSaysSo) {
  for (const bool by_flag : {true, false}) {
    options.stream_waits = by_flag ? StreamWaits::never : StreamWaits::when_short;
    config.has_stream_waits = by_flag;
    start(kGiB + kGiB / 2);
    release(use(kGiB, permanent_stream()));
    use(kGiB);
    EXPECT_EQ(stats().stream_waits, 0U);
    EXPECT_GT(stats().waits, 0U);
  }
}

TEST_F(Sharing, AThirdStreamComesAfterTheWaitsOfTheSecond) {
  constexpr std::size_t kSize = 240 * kMiB;
  start(kSize + 16 * kMiB);
  void* block = use(kSize, device->create_stream());
  also_use_on(device->create_stream(), block, kSize);
  release(block);
  use(kSize / 4, device->create_stream());
  use(kSize / 2, device->create_stream());
  EXPECT_EQ(stats().waits, 0U);
}

TEST_F(Sharing, TakesTheMemoryOfAStreamThatHasBeenDestroyed) {
  start(kGiB + kGiB / 2);
  Stream gone = device->create_stream();
  release(use(kGiB, gone));
  device->destroy_stream(gone);
  use(kGiB, device->create_stream());
  EXPECT_EQ(stats().stream_waits, 1U);
}

TEST_F(Sharing, MakesNoStreamWaitDuringACapture) {
  options.stream_waits = StreamWaits::always;
  start();
  release(use(kGiB, permanent_stream()));
  const PoolId pool = allocator->create_pool();
  allocator->begin_capture(pool, device->create_stream());
  use(kGiB);
  EXPECT_EQ(device->calls(Call::stream_wait_fence), 0U);
}

TEST_F(Sharing, OnePlanOverAllStreamsFitsATightDeviceWithoutStalls) {
  // On some of these the packing is thrown away, and the step is then planned as it runs.
  for (std::size_t capacity = 2300 * kMiB; capacity <= 2600 * kMiB; capacity += 50 * kMiB) {
    SCOPED_TRACE(capacity / kMiB);
    start(capacity);
    expect_settled(permanent_stream());
    stop();
  }
}

TEST_F(Sharing, AlwaysWaitingReservesLittleMoreThanIsLive) {
  options.stream_waits = StreamWaits::always;
  start();
  expect_settled(permanent_stream());
  EXPECT_LE(stats().max_reserved, stats().max_allocated * 27 / 25);
}

TEST_F(Sharing, EndsWhenTheLimitIsLifted) {
  start();
  allocator->set_limit(2400 * kMiB);
  Stream side = permanent_stream();
  expect_settled(side);
  allocator->set_limit(0);
  const std::uint64_t waits = stats().stream_waits;
  step(side);
  EXPECT_EQ(stats().stream_waits, waits);
}

TEST_F(Sharing, TheRestOfABlockThatWasTakenOverDoesNotWaitForTheTakersLaterWork) {
  options.stream_waits = StreamWaits::always;
  start();
  const std::array streams{permanent_stream(), permanent_stream(), permanent_stream()};
  void* later = allocator->allocate(256, streams[1]);
  release(use(128 * kMiB, streams[2]));
  void* block = use(128 * kMiB, streams[0]);
  also_use_on(streams[1], block, 128 * kMiB);
  release(block);
  use(32 * kMiB, streams[1]);
  device->launch(streams[1], later, 256);

  const std::uint64_t waits = stats().stream_waits;
  use(32 * kMiB, streams[2]);
  EXPECT_EQ(stats().stream_waits, waits + 1);
  EXPECT_TRUE(device->is_busy_elsewhere(later, 256, streams[2]));
}

TEST_F(Sharing, NoStreamWaitsForOneThatARecoveryHasTimedOutOn) {
  start();
  Stream stuck = device->create_stream();
  use(64 * kMiB);
  void* block = use(64 * kMiB, stuck);
  allocator->set_limit(stats().reserved);
  device->set_blocked(stuck, true);
  release(block);
  int waits = 0;
  device->set_hook([&](Call call) {
    if (call != Call::wait_fence || ++waits != 10) return;
    release(use(32 * kMiB));
    EXPECT_EQ(stats().stream_waits, 0U);
  });
  EXPECT_NE(refusal_of(100 * kMiB, stuck), std::nullopt);
  EXPECT_GE(waits, 10);
}

TEST_F(Sharing, AStuckStreamCostsOnlyItsOwnIdleMemory) {
  start();
  Stream receiver = permanent_stream();
  release(use(4 * kMiB, receiver));
  device->set_blocked(receiver, true);
  // Each larger block leaves a gap that only moving its memory puts to use.
  for (std::size_t index = 1; index <= 16; ++index) {
    void* scratch = use(index * 128 * kMiB);
    use(2 * kGiB);
    release(scratch);
  }
  EXPECT_LE(stats().max_reserved, stats().max_allocated * 51 / 50);
  // A wait for the stuck stream would have timed out.
  EXPECT_EQ(stats().waits, 15U);
}

TEST_F(Sharing, APermanentSideStreamHitsTheCacheWithoutAnyDeviceCall) {
  start();
  Stream side = permanent_stream();
  release(use(8 * kMiB, side));
  const std::uint64_t calls = device->calls();
  release(use(8 * kMiB, side));
  EXPECT_EQ(device->calls(), calls);

  // Its handle may now name another stream, which must not inherit its blocks unordered.
  allocator->retire_stream(side);
  device->destroy_stream(side);
  use(8 * kMiB, device->create_stream());
}

}  // namespace
}  // namespace warmalloc::safety
