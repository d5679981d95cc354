// Streams of which none leads lend each other extents. The rig checks that none is unmapped under unfinished work.
#include <array>
#include <cstdint>
#include <vector>

#include "safety/rig.h"
#include "strategy/mapped/recent_frees.h"

namespace warmalloc::safety {
namespace {

using internal::RecentFrees;

class Peers : public Rig {
 protected:
  void SetUp() override {
    start();
    for (Stream& stream : streams) {
      stream = device->create_stream();
      allocator->declare_permanent_stream(stream);
    }
  }

  // No size repeats, so that there is no plan.
  void serve_small_calls(std::size_t count = 100) {
    for (; count > 0; --count) release(use(2 * kMiB + 512 * ++small_calls, lender()));
  }

  // Three streams serve a large call each. The third finishes it, and is then at work on small ones.
  void serve_calls(std::size_t small_count = 100) {
    for (Stream stream : {streams[0], streams[1], lender()}) release(use(kGiB, stream));
    serve_small_calls(1);
    device->finish(lender());
    serve_small_calls(small_count);
  }

  // How much more memory it takes to serve the fourth stream.
  std::size_t growth_for(std::size_t bytes) {
    const std::size_t before = held();
    use(bytes, streams[3]);
    return held() - before;
  }

  void TearDown() override {
    allocator->check_invariants();
    EXPECT_EQ(stats().stream_waits + stats().waits, 0U);
    Rig::TearDown();
  }

  Stream lender() const { return streams[2]; }

  std::array<Stream, 4> streams{};
  std::size_t small_calls = 0;
};

TEST_F(Peers, OneThatIsAtWorkLendsWhatItHasFinishedWith) {
  serve_calls();
  EXPECT_LE(growth_for(900 * kMiB), 48 * kMiB);
}

TEST_F(Peers, NothingIsLentThatHasBeenUsedAgain) {
  serve_calls();
  release(use(600 * kMiB, lender()));
  serve_small_calls();
  const std::size_t growth = growth_for(kGiB);
  EXPECT_GE(growth, 600 * kMiB);
  EXPECT_LE(growth, 640 * kMiB);
}

TEST_F(Peers, NothingIsLentOnceTheLogHasLostAnUnfinishedFree) {
  serve_calls();
  release(use(kGiB, lender()));
  serve_small_calls(RecentFrees::kLength);
  EXPECT_EQ(growth_for(512 * kMiB), 512 * kMiB);
}

TEST_F(Peers, NothingIsLentThatWasNeededJustNow) {
  serve_calls(1);
  EXPECT_EQ(growth_for(512 * kMiB), 512 * kMiB);
}

TEST_F(Peers, TheLenderKeepsItsAddresses) {
  serve_calls();
  void* before = use(kGiB, lender());
  release(before);
  serve_small_calls(1);
  device->finish(lender());
  serve_small_calls();
  EXPECT_LE(growth_for(512 * kMiB), 48 * kMiB);
  device->finish(lender());
  EXPECT_EQ(use(kGiB, lender()), before);
}

TEST_F(Peers, WhatOneHasTakenOverFromARestingStreamIsPassedOnInPlace) {
  const auto serve_and_finish = [&](std::size_t bytes, Stream stream) {
    void* block = use(bytes, stream);
    release(block);
    use(2 * kMiB, stream);  // It records the fence.
    device->finish(stream);
    return block;
  };
  serve_calls();
  serve_and_finish(3 * kGiB, streams[0]);
  serve_small_calls();
  const std::uint64_t calls = stats().driver_calls;
  void* borrowed = serve_and_finish(2 * kGiB, streams[1]);
  EXPECT_EQ(use(2 * kGiB, streams[3]), borrowed);
  EXPECT_EQ(stats().driver_calls, calls);
}

TEST_F(Peers, TheWeightsOfARestingStreamMakeItNoLeader) {
  use_many(5, kGiB / 2);
  for (int index = 0; index < 100; ++index) release(use(256, streams[0]));
  serve_calls();
  EXPECT_LE(growth_for(512 * kMiB), 48 * kMiB);
}

TEST_F(Peers, NothingIsLentWhileLittleIsWastedBesideTheWeights) {
  use_many(16, kGiB);
  for (int index = 0; index < 100; ++index) release(use(256, streams[0]));
  serve_calls();
  EXPECT_EQ(growth_for(512 * kMiB), 512 * kMiB);
}

TEST_F(Peers, BesideALeaderCacheHitsCallNothing) {
  release(use(8 * kGiB));
  serve_calls(1);
  const std::uint64_t calls = device->calls();
  for (int index = 0; index < 4; ++index) release({use(kGiB, lender()), use(kGiB)});
  EXPECT_EQ(device->calls(), calls);
}

TEST(RecentFrees, TellsWhatWasFreedAfterATickIfItReachesBackThatFar) {
  using internal::Tick;
  RecentFrees frees(Tick{1});
  EXPECT_FALSE(frees.after(Tick{0}));
  frees.note({0, 100}, Tick{2});
  frees.note({40, 50}, Tick{3});
  frees.note({50, 70}, Tick{3});
  frees.note({200, 300}, Tick{2});
  EXPECT_EQ(frees.unfenced_bytes(Tick{3}), 30U);
  EXPECT_EQ(frees.unfenced_bytes(Tick{4}), 0U);

  const auto bytes_after = [&](Tick tick) {
    std::size_t bytes = 0;
    const internal::RangeSet ranges = frees.after(tick).value_or(internal::RangeSet());
    for (const internal::Range range : ranges.ranges()) bytes += range.size();
    return bytes;
  };
  EXPECT_EQ(bytes_after(Tick{1}), 200U);
  EXPECT_EQ(bytes_after(Tick{2}), 30U);

  for (std::size_t count = 0; count < RecentFrees::kLength; ++count) frees.note({0, 1}, Tick{4});
  EXPECT_FALSE(frees.after(Tick{2}));
  EXPECT_EQ(bytes_after(Tick{3}), 1U);
}

}  // namespace
}  // namespace warmalloc::safety
