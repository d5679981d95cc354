// Streams of which none leads lend each other parts of free blocks. The rig checks that each is safe for its taker.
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

  // Three streams serve a large call each. The third then goes on with small ones, and has finished all but the last.
  void serve_calls() {
    for (Stream stream : {streams[0], streams[1], lender()}) release(use(kGiB, stream));
    release(use(16 * kMiB, lender()));
    device->finish(lender());
    release(use(16 * kMiB, lender()));
  }

  void TearDown() override {
    allocator->check_invariants();
    EXPECT_EQ(stats().stream_waits, 0U);
    Rig::TearDown();
  }

  Stream lender() const { return streams[2]; }
  Stream taker() const { return streams[3]; }

  std::array<Stream, 4> streams{};
};

TEST_F(Peers, OneThatIsAtWorkLendsWhatItHasFinishedWith) {
  serve_calls();
  const Stats before = stats();
  use(kGiB - 16 * kMiB, taker());
  EXPECT_EQ(stats().driver_calls, before.driver_calls);
  EXPECT_EQ(stats().waits, 0U);
}

TEST_F(Peers, FinishedExtentsMoveWhereTheyAreTooFewInPlace) {
  serve_calls();
  use(2 * kGiB, taker());
  EXPECT_LE(held(), 4 * kGiB + 64 * kMiB);
  EXPECT_EQ(stats().waits, 0U);
}

TEST_F(Peers, NothingIsLentThatHasBeenUsedAgain) {
  serve_calls();
  void* low = use(400 * kMiB, lender());
  release({use(400 * kMiB, lender()), low});
  use(kGiB - 16 * kMiB, taker());
  EXPECT_GE(held(), 3 * kGiB + 700 * kMiB);
}

TEST_F(Peers, NothingIsLentOnceTheLogHasLostAnUnfinishedFree) {
  serve_calls();
  release(use(kGiB, lender()));
  // No size repeats, so that there is no plan.
  for (std::size_t index = 0; index < RecentFrees::kLength; ++index) release(use(2 * kMiB + index * 512, lender()));
  use(512 * kMiB, taker());
  EXPECT_EQ(held(), 3 * kGiB + 512 * kMiB);
}

TEST_F(Peers, TheWeightsOfARestingStreamMakeItNoLeader) {
  use_many(8, kGiB);
  for (int index = 0; index < 100; ++index) release(use(256, streams[0]));
  serve_calls();
  const std::size_t before = held();
  use(512 * kMiB, taker());
  EXPECT_EQ(held(), before);
}

TEST_F(Peers, BesideALeaderCacheHitsCallNothing) {
  release(use(8 * kGiB));
  serve_calls();
  const std::uint64_t calls = device->calls();
  for (int index = 0; index < 4; ++index) release({use(kGiB, lender()), use(kGiB)});
  EXPECT_EQ(device->calls(), calls);
}

TEST_F(Peers, TheLenderHasItsBlockInOnePieceAfterwards) {
  serve_calls();
  use(16 * kMiB, taker());
  EXPECT_GE(allocator->largest_free_block(lender()), kGiB - 32 * kMiB);
  use(3 * kGiB, taker());
  release(use(kGiB, lender()));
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
