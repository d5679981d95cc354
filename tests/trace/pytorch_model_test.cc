#include <gtest/gtest.h>

#include <array>
#include <string>

#include "trace/trace_text.h"
#include "warmalloc/replay.h"

namespace warmalloc::test {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr std::array kPolicies = {PyTorchPolicy::standard, PyTorchPolicy::expandable_segments};
constexpr const char* kRecording = "# warmalloc trace version 2\nevent,id,bytes,stream,pool\n";

struct Measured {
  const char* trace;
  std::array<double, 2> bytes;
  std::array<double, 2> driver_ms;
};

// The figures are those of PyTorch 2.10's own library on the stand-in runtime, as `make figures` runs it.
TEST(PyTorchModel, ReservesAndCostsWhatPyTorchDoes) {
  for (const Measured& real : {
           Measured{"repeating/resnet50", {12392071168, 11817451520}, {15.1, 58.6}},
           Measured{"flushing/gpt_empty_cache", {24647827456, 24647827456}, {679.8, 3146.1}},
           Measured{"streams/offload_record_stream", {16429088768, 16179527680}, {32.5, 77.4}},
       }) {
    const Trace trace = read_trace(std::string(WARMALLOC_TRACES_DIR "/") + real.trace + ".csv.gz");
    for (std::size_t index = 0; index < kPolicies.size(); ++index) {
      const ReplayResult result = replay_pytorch(trace, kPolicies[index], {.lag = ReplaySettings::kUsualLag});
      EXPECT_NEAR(static_cast<double>(result.peak_reserved) / real.bytes[index], 1, 0.01) << real.trace;
      EXPECT_NEAR(1000 * result.work.seconds / real.driver_ms[index], 1, 0.03) << real.trace;
    }
  }
}

TEST(PyTorchModel, EmptiesItsCacheBeforeItRunsOutOfMemory) {
  const Trace trace = parse(kHeader + std::string("alloc,1,62914560,0\nfree,1,,\nalloc,2,83886080,1\n"));
  for (const PyTorchPolicy policy : kPolicies) {
    EXPECT_EQ(replay_pytorch(trace, policy).peak_reserved, 140 * kMiB);
    const ReplayResult tight = replay_pytorch(trace, policy, {.capacity = 80 * kMiB, .lag = 10});
    EXPECT_TRUE(tight.completed);
    EXPECT_EQ(tight.work.host_waits, 1);
    EXPECT_FALSE(replay_pytorch(trace, policy, {.capacity = 78 * kMiB, .lag = 10}).completed);
  }
}

TEST(PyTorchModel, OnlyExpandableSegmentsGiveBackTheRestOfASplitSegment) {
  const Trace trace =
      parse(kHeader + std::string("alloc,1,104857600,0\nfree,1,,\nalloc,2,2097152,0\nempty_cache,,,\n"));
  EXPECT_EQ(replay_pytorch(trace, PyTorchPolicy::standard).stats.reserved, 100 * kMiB);
  EXPECT_EQ(replay_pytorch(trace, PyTorchPolicy::expandable_segments).stats.reserved, 20 * kMiB);
}

TEST(PyTorchModel, KeepsAPrivatePoolUntilItIsReleased) {
  const std::string captured =
      kRecording + std::string("begin_capture,,,,1\nalloc,1,20971520,0,1\nfree,1,,,\nend_capture,,,,1\n");
  for (const PyTorchPolicy policy : kPolicies) {
    const auto reserved_after = [&](const char* rows) {
      return replay_pytorch(parse(captured + rows), policy).stats.reserved;
    };
    EXPECT_EQ(reserved_after("empty_cache,,,,\nalloc,2,20971520,0,\n"), 40 * kMiB);
    EXPECT_EQ(reserved_after("release_pool,,,,1\nempty_cache,,,,\n"), 0);
  }
}

}  // namespace
}  // namespace warmalloc::test
