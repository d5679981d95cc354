#include "warmalloc/replay.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "replay/replay_device.h"
#include "trace/trace_text.h"
#include "warmalloc/errors.h"

namespace warmalloc::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Kind = TraceEvent::Kind;

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr std::array kStrategies = {Strategy::planned, Strategy::auto_growth, Strategy::auto_growth_v2,
                                    Strategy::cuda_malloc_async};

Options using_strategy(Strategy strategy) { return {.strategy = strategy, .log_level = LogLevel::off}; }

template <class Member>
auto column(const ReplayResult& result, Member ReplayStep::*member) {
  std::vector<Member> values;
  for (const ReplayStep& step : result.steps) values.push_back(step.*member);
  return values;
}

TEST(Replay, SplitsThePeaksAtTheEndOfWarmup) {
  const Trace trace =
      parse(kHeader + repeated_rows(1, std::array{8 * kMiB}) + repeated_rows(1, std::array{6 * kMiB}, "step,,,\n", 10) +
            repeated_rows(4, std::array{4 * kMiB - 1}, "step,,,\n", 20));
  const ReplayResult result = replay(trace, using_strategy(Strategy::auto_growth_v2));
  EXPECT_TRUE(result.completed);
  EXPECT_EQ(result.events, trace.events.size());
  EXPECT_EQ(result.warmup_end, 9);
  EXPECT_EQ(result.stats.max_allocated, 8 * kMiB);
  EXPECT_EQ(result.stats.max_reserved_in_warmup, 18 * kMiB);
  EXPECT_EQ(result.stats.max_reserved_after_warmup, 4 * kMiB);
  // The fourth step releases three chunks and takes one.
  EXPECT_THAT(column(result, &ReplayStep::driver_calls), ElementsAre(1, 1, 1, 4, 0, 0));
}

TEST(Replay, OnlySettledStepsCountAsBusy) {
  const std::array usual = {4 * kMiB, 4 * kMiB};
  const Trace trace = parse(kHeader + repeated_rows(5, usual) +
                            repeated_rows(1, std::array{8 * kMiB}, "step,,,\n", 20) +  // No new peak, but a new chunk.
                            repeated_rows(3, std::array{16 * kMiB}, "step,,,\n", 30));
  const ReplayResult result = replay(trace, using_strategy(Strategy::auto_growth));
  EXPECT_THAT(column(result, &ReplayStep::settled),
              ElementsAre(false, false, false, false, true, true, false, false, true));
  EXPECT_EQ(result.settled_steps, 3);
  EXPECT_EQ(result.busy_steps, 1);
  EXPECT_TRUE((ReplayStep{.waits = 1}.busy()));
}

TEST(Replay, StopsAtTheRequestThatDoesNotFit) {
  const Trace trace = parse(fixture("version1.csv"));
  for (const Strategy strategy : kStrategies) {
    const ReplayResult result = replay(trace, using_strategy(strategy), {.capacity = 1024 * kMiB});
    EXPECT_FALSE(result.completed);
    EXPECT_EQ(result.events, 3);
    EXPECT_THAT(result.out_of_memory, HasSubstr("11.18 GiB"));
  }
}

TEST(Replay, KeepsTheAlignmentThatTheJobHad) {
  const std::string rows = kHeader + std::string("alloc,1,8,0\n");
  EXPECT_EQ(replay(parse(rows), {}).stats.max_allocated, 256);
  EXPECT_EQ(replay(parse("# warmalloc alignment 512\n" + rows), {}).stats.max_allocated, 512);
}

TEST(Replay, TheTimelineKeepsThePeaks) {
  const Trace trace = read_trace(WARMALLOC_TRACES_DIR "/repeating/resnet50.csv.gz");
  const ReplayResult result = replay(trace, using_strategy(Strategy::auto_growth_v2), {.timeline_points = 50});
  ASSERT_EQ(result.timeline.size(), 50);
  EXPECT_EQ(result.timeline.back().event, trace.events.size());
  EXPECT_EQ(std::ranges::max(result.timeline, {}, &TimelinePoint::requested).requested, result.stats.max_requested);
  EXPECT_EQ(std::ranges::max(result.timeline, {}, &TimelinePoint::reserved).reserved, result.stats.max_reserved);
}

TEST(Replay, RefusesEventsThatDoNotFitTogether) {
  for (const TraceEvent& event : {TraceEvent{.kind = Kind::free}, TraceEvent{.bytes = 8, .slot = 1},
                                  TraceEvent{.bytes = 8, .stream = 1}, TraceEvent{.kind = Kind::begin_capture}}) {
    Trace trace;
    trace.events = {event};
    trace.slots = 1;
    EXPECT_THAT([&] { replay(trace, {}); }, ThrowsMessage<Error>(HasSubstr("event 1: its ")));
  }
}

TEST(LaggingReplay, EveryStrategyIsSafeOnAJobWithASideStream) {
  const Trace trace = read_trace(WARMALLOC_TRACES_DIR "/streams/convnext_prefetch.csv.gz");
  for (const Strategy strategy : kStrategies) {
    for (const std::size_t lag : {std::size_t{500}, ReplaySettings::kUntilWaitedFor}) {
      EXPECT_TRUE(replay(trace, using_strategy(strategy), {.lag = lag}).completed) << to_string(strategy);
    }
  }
}

TEST(LaggingReplay, HoldsSharedBlocksForAsLongAsItLags) {
  std::string text = kHeader;
  for (int id = 0; id < 100; ++id) {
    const std::string name = std::to_string(id);
    text.append("alloc,").append(name).append(",1048576,0\nuse,").append(name).append(",,1\nfree,").append(name);
    text.append(",,\n");
  }
  const auto reserved = [trace = parse(text)](std::size_t lag) {
    return replay(trace, using_strategy(Strategy::auto_growth), {.lag = lag}).stats.max_reserved / kMiB;
  };
  EXPECT_EQ(reserved(0), 1);
  EXPECT_THAT(reserved(30), ::testing::AllOf(::testing::Ge(10), ::testing::Le(21)));
  EXPECT_EQ(reserved(ReplaySettings::kUntilWaitedFor), 100);
}

// The test plays an allocator that does not wait.
TEST(LaggingReplay, CatchesEarlyReuseAndEarlyRelease) {
  Trace trace;
  trace.slots = 1;
  trace.streams = 2;
  internal::ReplayDevice lagging(trace, {.lag = ReplaySettings::kUntilWaitedFor});
  Device& device = *lagging.device();
  Device::Address address = 0;
  Device::Page page{};
  ASSERT_TRUE(device.reserve_addresses(2 * kMiB, address).ok());
  const auto* block = reinterpret_cast<void*>(address);
  const auto allocate_on = [&](std::uint32_t stream) { lagging.queue_work({.bytes = kMiB, .stream = stream}, block); };
  EXPECT_THAT([&] { allocate_on(0); }, ThrowsMessage<Error>(HasSubstr("no memory behind it")));

  ASSERT_TRUE(device.create_page(Device::PageLocation::device, page).ok() && device.map_page(address, page).ok() &&
              device.grant_access(address, 2 * kMiB).ok());
  allocate_on(0);
  lagging.queue_work({.bytes = kMiB, .kind = Kind::free}, block);
  EXPECT_THAT([&] { allocate_on(1); }, ThrowsMessage<Error>(HasSubstr("another stream")));

  lagging.require_no_violations();
  static_cast<void>(device.unmap_pages(address, 2 * kMiB));
  EXPECT_THROW(lagging.require_no_violations(), Error);
}

}  // namespace
}  // namespace warmalloc::test
