// Order between the simulator's streams.
#include <gmock/gmock.h>

#include <array>
#include <random>

#include "device/support.h"
#include "warmalloc/simulated_device.h"

namespace warmalloc::device_test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

struct Streams {
  explicit Streams(bool lagging) : device({.lagging = lagging}) {}

  // Returns the memory that the work touches.
  void* work_on(Stream stream) {
    void* memory = pointer(make.chunk(kMiB));
    device.launch(stream, memory, kMiB);
    return memory;
  }
  void follow(Stream follower, Stream leader) { must(device.stream_wait_fence(follower, make.fence_on(leader))); }

  SimulatedDevice device;
  Maker make{device};
  Stream first = device.create_stream();
  Stream second = device.create_stream();
  Stream third = device.create_stream();
};

struct LaggingStreams : testing::Test, Streams {
  LaggingStreams() : Streams(true) {}
};
struct PromptStreams : testing::Test, Streams {
  PromptStreams() : Streams(false) {}
};

TEST_F(LaggingStreams, AWaitCoversTheWorkBeforeTheRecordAndNoMore) {
  const void* before = work_on(first);
  const Device::Fence fence = make.fence_on(first);
  const void* after = work_on(first);
  must(device.stream_wait_fence(second, fence));
  must(device.record_fence(fence, first, 0));
  EXPECT_FALSE(device.is_busy_elsewhere(before, kMiB, second));
  EXPECT_TRUE(device.is_busy_elsewhere(after, kMiB, second));
  EXPECT_TRUE(device.is_busy_elsewhere(before, kMiB, third));
  EXPECT_TRUE(device.is_busy(before, kMiB));
}

TEST_F(LaggingStreams, TheProgramsOwnWaitOrdersWorkAndIsNoCall) {
  const void* before = work_on(first);
  const std::uint64_t calls = device.calls();
  device.wait_for_stream(second, first);
  EXPECT_EQ(device.calls(), calls);
  const void* after = work_on(first);
  EXPECT_FALSE(device.is_busy_elsewhere(before, kMiB, second));
  EXPECT_TRUE(device.is_busy_elsewhere(after, kMiB, second));
}

TEST_F(LaggingStreams, OrderPassesThroughAStreamOnlyFromItsWaitOn) {
  const void* memory = work_on(first);
  const Device::Fence too_early = make.fence_on(second);
  follow(second, first);
  must(device.stream_wait_fence(third, too_early));
  EXPECT_TRUE(device.is_busy_elsewhere(memory, kMiB, third));
  follow(third, second);
  device.destroy_stream(second);
  EXPECT_FALSE(device.is_busy_elsewhere(memory, kMiB, third));
}

TEST_F(LaggingStreams, FinishingAStreamFinishesWhatItWaitedFor) {
  const void* before = work_on(first);
  const Device::Fence too_early = make.fence_on(second);
  follow(second, first);
  follow(third, second);
  const void* after = work_on(first);
  must(device.wait_fence(too_early, Device::kForever));
  EXPECT_TRUE(device.is_busy(before, kMiB));
  must(device.wait_fence(make.fence_on(third), Device::kForever));
  EXPECT_FALSE(device.is_busy(before, kMiB));
  EXPECT_TRUE(device.is_busy(after, kMiB));
}

TEST_F(PromptStreams, AStreamIsHeldUntilEveryBlockedStreamThatItAwaitsRuns) {
  device.set_blocked(first, true);
  device.set_blocked(second, true);
  follow(third, first);
  const void* early = work_on(third);
  follow(third, second);
  const void* late = work_on(third);
  EXPECT_TRUE(is(device.wait_fence(make.fence_on(third), std::chrono::milliseconds(1)), Code::not_ready));
  EXPECT_TRUE(device.is_busy(early, kMiB));
  device.set_blocked(first, false);
  EXPECT_FALSE(device.is_busy(early, kMiB));
  EXPECT_TRUE(device.is_busy(late, kMiB));
  device.set_blocked(second, false);
  EXPECT_FALSE(device.is_busy(late, kMiB));
  EXPECT_FALSE(device.is_busy(work_on(third), kMiB));
}

TEST_F(LaggingStreams, AWaitThatInvolvesACapturingStreamIsAViolation) {
  const Device::Fence of_first = make.fence_on(first);
  const Device::Fence of_second = make.fence_on(second);
  device.begin_capture(first);
  must(device.stream_wait_fence(third, of_second));
  EXPECT_TRUE(is(device.stream_wait_fence(first, of_second), Code::capturing));
  must(device.stream_wait_fence(second, of_first));
  EXPECT_THAT(device.violations(), ElementsAre(HasSubstr("that is to wait"), HasSubstr("the fence's stream")));
}

TEST_F(LaggingStreams, OverlappingWorkIsRememberedByteForByte) {
  constexpr std::size_t kBytes = 64;
  const Address base = make.chunk(kBytes);
  std::array<bool, kBytes> unordered{};
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    if (random() % 8 == 0) {
      random() % 2 == 0 ? follow(second, first) : must(device.wait_fence(make.fence_on(first), Device::kForever));
      unordered.fill(false);
    }
    const std::size_t begin = random() % kBytes;
    const std::size_t bytes = random() % std::min<std::size_t>(16, kBytes - begin + 1);
    device.launch(first, pointer(base + begin), bytes);
    std::fill_n(unordered.begin() + begin, bytes, true);
    for (std::size_t byte = 0; byte < kBytes; ++byte) {
      ASSERT_EQ(device.is_busy_elsewhere(pointer(base + byte), 1, second), unordered[byte]);
    }
  }
}

TEST_F(LaggingStreams, ALongRelayThatNeverFinishesStaysInOrder) {
  const std::array streams = {first, second, third};
  const void* memory = work_on(first);
  const Device::Fence baton = make.fence();
  for (std::size_t leg = 0; leg < 200'000; ++leg) {
    const Stream next = streams[(leg + 1) % 3];
    must(device.record_fence(baton, streams[leg % 3], 0));
    ASSERT_TRUE(device.is_busy_elsewhere(memory, kMiB, next));
    must(device.stream_wait_fence(next, baton));
    ASSERT_FALSE(device.is_busy_elsewhere(memory, kMiB, next));
    device.launch(next, memory, kMiB);
  }
}

}  // namespace
}  // namespace warmalloc::device_test
