// The integer algorithms, each against a naive version or a case worked out by hand.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "placement/free_index.h"
#include "placement/history.h"
#include "placement/lasting_sizes.h"
#include "placement/packer.h"
#include "placement/plan_checker.h"
#include "placement/range_set.h"
#include "placement/slot_guard.h"
#include "placement/step_finder.h"

namespace warmalloc::internal {
namespace {

using testing::ElementsAre;

struct Node {
  Address address = 0;
  std::size_t size = 0;
  Node* smaller = nullptr;
  Node* larger = nullptr;
};

TEST(FreeIndex, AgreesWithAnOrderedSet) {
  std::mt19937_64 random(1);
  const auto any_size = [&] { return (1 + random() % 70) * kMinAlignment << (random() % 4 * 12); };
  using Key = std::pair<std::size_t, Address>;
  const auto key = [](const Node* node) { return node != nullptr ? Key(node->size, node->address) : Key(); };
  std::vector<Node> nodes(2000);
  FreeIndex<Node> index;
  std::set<Key> expected;
  const auto at = [&](auto position) { return position != expected.end() ? *position : Key(); };

  for (int round = 0; round < 50'000; ++round) {
    const std::size_t which = random() % nodes.size();
    Node& node = nodes[which];
    if (expected.erase(key(&node)) > 0) {
      index.erase(&node);
    } else {
      node = {.address = which * 4096, .size = any_size()};
      index.insert(&node);
      expected.insert(key(&node));
      ASSERT_EQ(key(index.after(&node)), at(expected.upper_bound(key(&node))));
      ASSERT_EQ(key(index.largest()), *expected.rbegin());
    }
    const std::size_t size = any_size();
    ASSERT_EQ(key(index.best_fit(size)), at(expected.lower_bound({size, 0})));
    auto next = expected.lower_bound({size, 0});
    int left = 20;
    index.for_each_fit(size, [&](const Node* fit) { return key(fit) == at(next) && (++next, --left > 0); });
    ASSERT_TRUE(left == 0 || next == expected.end());
  }
}

TEST(RangeSet, MergesWhatTouchesAndFindsGaps) {
  RangeSet set;
  for (const Range range : {Range{10, 20}, Range{40, 50}, Range{20, 25}, Range{28, 30}}) set.add(range);
  EXPECT_EQ(set.ranges().size(), 3U);
  EXPECT_EQ(set.first_gap(0, 10), 0U);
  EXPECT_EQ(set.first_gap(5, 6), 30U);
  EXPECT_EQ(set.first_gap(0, 11), 50U);
  std::vector<std::size_t> bounds;
  set.for_each_gap({15, 45}, [&](Range gap) { bounds.insert(bounds.end(), {gap.begin, gap.end}); });
  EXPECT_THAT(bounds, ElementsAre(25, 28, 30, 40));
}

TEST(SlotGuard, RefusesASlotExactlyWhenItOverlapsATakenOneOrIsNotOpen) {
  std::mt19937_64 random(2);
  std::vector<Range> slots;
  std::vector<std::size_t> cuts;
  for (int count = 0; count < 600; ++count) {
    const std::size_t begin = random() % 10'000;
    slots.push_back({begin, begin + 1 + random() % (count % 20 == 0 ? 3000 : 60)});
    cuts.insert(cuts.end(), {slots.back().begin, slots.back().end});
  }
  const Range open{777, 9000};
  SlotGuard guard(cuts);
  guard.open(open);
  EXPECT_FALSE(guard.try_set({}));

  std::set<std::size_t> taken;
  for (int round = 0; round < 50'000; ++round) {
    const std::size_t index = random() % slots.size();
    const Range slot = slots[index];
    if (taken.erase(index) > 0) {
      guard.clear(guard.bits_of(slot));
      continue;
    }
    const auto overlaps = [&](std::size_t other) { return !intersection(slots[other], slot).empty(); };
    const bool free = open.begin <= slot.begin && slot.end <= open.end && std::ranges::none_of(taken, overlaps);
    ASSERT_EQ(guard.try_set(guard.bits_of(slot)), free);
    if (free) taken.insert(index);
  }
}

bool sound(const std::vector<Tenancy>& blocks, const std::vector<std::size_t>& offsets) {
  return is_sound(blocks, offsets, 10, 2);
}

TEST(PlanChecker, AcceptsReuseAfterAFreeAndRefusesAnOverlap) {
  EXPECT_TRUE(sound({{4, 0, 3}, {4, 3, 2}}, {0, 0}));
  EXPECT_TRUE(sound({{4, 0, 5}, {4, 3, 2}}, {0, 4}));
  EXPECT_FALSE(sound({{4, 0, 4}, {4, 3, 2}}, {0, 2}));
  EXPECT_FALSE(sound({{4, 0, 4}, {4, 3, 2}}, {2, 0}));
}

TEST(PlanChecker, FollowsABlockIntoTheNextRound) {
  EXPECT_TRUE(sound({{4, 8, 4}, {4, 2, 1}}, {0, 0}));
  EXPECT_FALSE(sound({{4, 8, 5}, {4, 2, 1}}, {0, 0}));
  EXPECT_TRUE(sound({{4, 8, 10}}, {0}));
  EXPECT_FALSE(sound({{4, 8, 11}}, {0}));
}

TEST(PlanChecker, RefusesMalformedPlans) {
  EXPECT_FALSE(sound({{4, 0, 1}}, {1}));
  EXPECT_FALSE(sound({{4, 10, 1}}, {0}));
  EXPECT_FALSE(sound({{4, 0, 0}}, {0}));
  EXPECT_FALSE(sound({{4, 0, 1}}, {}));
  EXPECT_FALSE(sound({{4, 0, 1}}, {SIZE_MAX - 1}));
}

TEST(Packer, IsSoundAndNearTheFloorOnRandomLifetimes) {
  std::mt19937_64 random(3);
  for (const std::size_t circle : {1, 2, 7, 16, 17, 100, 1500}) {
    std::vector<Tenancy> blocks;
    for (std::size_t birth = 0; birth < circle; ++birth) {
      const std::size_t longest = random() % 3 == 0 ? circle : std::min<std::size_t>(circle, 5);
      blocks.push_back({(1 + random() % 50) * kMinAlignment, birth, 1 + random() % longest});
    }
    const Packing packing = pack(blocks, circle);
    EXPECT_TRUE(is_sound(blocks, packing.offsets, circle, kMinAlignment)) << circle;
    EXPECT_GE(packing.height, peak_load(blocks, circle));
    EXPECT_LE(packing.height, peak_load(blocks, circle) * 5 / 4);
  }
}

TEST(Packer, PacksAStackOfActivationsExactly) {
  constexpr std::size_t kLayers = 200;
  std::vector<Tenancy> blocks;
  for (std::size_t layer = 0; layer < kLayers; ++layer) {
    blocks.push_back({(1 + layer % 3) * kMiB, layer, 2 * (kLayers - layer) - 1});
    blocks.push_back({kMiB, kLayers + layer, 1});
  }
  EXPECT_EQ(pack(blocks, 2 * kLayers).height, peak_load(blocks, 2 * kLayers));
}

class Job {
 public:
  std::uint64_t allocate(std::size_t size) {
    history.extend();
    return history.note_request(size, 0);
  }
  void free(std::uint64_t serial) { history.note_free(serial, history[serial].size); }

  // Identical layers, and then their blocks in reverse.
  void forward_and_backward(std::size_t layers) {
    std::vector<std::uint64_t> activations = {allocate(50)};
    for (std::size_t layer = 0; layer < layers; ++layer) {
      free(allocate(7));
      activations.push_back(allocate(10));
    }
    for (; !activations.empty(); activations.pop_back()) free(activations.back());
  }

  std::optional<Step> step(double repeats = 2) const { return find_step(history, repeats, 4); }
  std::size_t period(double repeats = 2) const { return step(repeats).value_or(Step{}).period; }

  History history;
};

TEST(StepFinder, TakesTheStepAndNotALayer) {
  Job job;
  job.forward_and_backward(12);
  EXPECT_EQ(job.period(), 0U);
  job.forward_and_backward(12);
  const Step step = job.step().value_or(Step{});
  ASSERT_EQ(step.period, 25U);
  EXPECT_EQ(step.lifetimes[0], 25U);
  EXPECT_EQ(step.lifetimes[1], 1U);
  EXPECT_EQ(step.lifetimes[2], 23U);
}

TEST(StepFinder, TellsEqualSizesApartByLiveMemory) {
  Job job;
  for (int round = 0; round < 4; ++round) {
    std::vector<std::uint64_t> blocks(16);
    for (auto& block : blocks) block = job.allocate(32);
    for (const auto block : blocks) job.free(block);
  }
  EXPECT_EQ(job.period(), 16U);
}

TEST(StepFinder, TakesInAllMicroBatchesWhenOnlyLifetimesTellThemApart) {
  Job job;
  for (int round = 0; round < 3; ++round) {
    std::uint64_t gradient = 0;
    for (int batch = 0; batch < 3; ++batch) {
      job.forward_and_backward(4);
      const std::uint64_t partial = job.allocate(3);
      if (batch == 0) {
        gradient = partial;
      } else {
        job.free(partial);
      }
    }
    job.free(gradient);
  }
  EXPECT_EQ(job.period(), 30U);
}

TEST(StepFinder, LeavesOutABlockThatIsNeverFreed) {
  Job job;
  for (int round = 0; round < 3; ++round) {
    job.forward_and_backward(12);
    job.allocate(1);
  }
  const Step step = job.step().value_or(Step{});
  ASSERT_EQ(step.period, 26U);
  EXPECT_EQ(step.irregular(), 1U);
  EXPECT_EQ(step.lifetimes.back(), 0U);
}

TEST(StepFinder, AcceptsPartOfASecondRepeatOnlyIfAskedTo) {
  Job job;
  job.free(job.allocate(99));
  for (std::size_t size = 4; size <= 10; ++size) job.free(job.allocate(size));
  for (std::size_t size = 1; size <= 10; ++size) job.free(job.allocate(size));
  EXPECT_EQ(job.period(2), 0U);
  EXPECT_EQ(job.period(1.5), 10U);
}

TEST(History, KeepsTheNewestRequestsInBoundedMemory) {
  Job job;
  const std::uint64_t oldest = job.allocate(5);
  for (std::size_t count = 0; count < History::kMaxCapacity; ++count) job.allocate(1);
  EXPECT_EQ(job.history.size(), History::kMaxCapacity);
  EXPECT_EQ(job.history.begin(), oldest + 1);
  // Its record has gone to the newest request, which must not take the free for its own.
  job.history.note_free(oldest, 5);
  EXPECT_EQ(job.history[job.history.end() - 1].lifetime, 0U);
  EXPECT_EQ(job.history.live(), History::kMaxCapacity);
}

TEST(LastingSizes, AreThoseLoadedFirstAndThoseThatOutliveACycle) {
  Job job;
  LastingSizes sizes;
  job.allocate(100);
  sizes.update(job.history, 0);
  job.free(job.allocate(7));
  job.allocate(30);
  sizes.update(job.history, 1);
  EXPECT_TRUE(sizes.contains(100));
  EXPECT_FALSE(sizes.contains(30));
  sizes.update(job.history, 2);
  EXPECT_TRUE(sizes.contains(30));
  EXPECT_FALSE(sizes.contains(7));
}

}  // namespace
}  // namespace warmalloc::internal
