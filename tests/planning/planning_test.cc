// Finding a step and planning it, with integers alone.
#include <gtest/gtest.h>

#include <optional>
#include <vector>

#include "planning/history.h"
#include "planning/step_finder.h"
#include "planning/weight_sizes.h"

namespace warmalloc::internal {
namespace {

class Job {
 public:
  Serial allocate(std::size_t size) {
    history.extend();
    return history.note_request(size, 0);
  }
  void free(Serial serial) { history.note_free(serial, history[serial].size); }

  // Identical layers, and then their blocks in reverse.
  void forward_and_backward(std::size_t layers) {
    std::vector<Serial> activations = {allocate(50)};
    for (std::size_t layer = 0; layer < layers; ++layer) {
      free(allocate(7));
      activations.push_back(allocate(10));
    }
    for (; !activations.empty(); activations.pop_back()) free(activations.back());
  }

  std::optional<Step> step(double repeats = 2) const { return find_step(snapshot(), repeats, 4); }
  std::size_t period(double repeats = 2) const { return step(repeats).value_or(Step{}).period; }

  std::vector<Request> snapshot() const {
    std::vector<Request> requests;
    history.copy(history.begin(), history.size(), requests);
    return requests;
  }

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
    std::vector<Serial> blocks(16);
    for (auto& block : blocks) block = job.allocate(32);
    for (const auto block : blocks) job.free(block);
  }
  EXPECT_EQ(job.period(), 16U);
}

TEST(StepFinder, TakesInAllMicroBatchesWhenOnlyLifetimesTellThemApart) {
  Job job;
  for (int round = 0; round < 3; ++round) {
    Serial gradient{};
    for (int batch = 0; batch < 3; ++batch) {
      job.forward_and_backward(4);
      const Serial partial = job.allocate(3);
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
  const Serial oldest = job.allocate(5);
  for (std::size_t count = 0; count < History::kMaxCapacity; ++count) job.allocate(1);
  EXPECT_EQ(job.history.size(), History::kMaxCapacity);
  EXPECT_EQ(job.history.begin(), oldest + 1);
  // Its record has gone to the newest request, which must not take the free for its own.
  job.history.note_free(oldest, 5);
  EXPECT_EQ(job.history[job.history.end() - 1].lifetime, 0U);
  EXPECT_EQ(job.history.live(), History::kMaxCapacity);
}

TEST(WeightSizes, AreThoseAllocatedBeforeTheFirstFree) {
  WeightSizes sizes;
  sizes.note_request(100, 0);
  sizes.note_request(7, 100);
  sizes.note_request(30, 100);
  sizes.note_request(40, 107);
  EXPECT_TRUE(sizes.contains(100));
  EXPECT_FALSE(sizes.contains(30));
  EXPECT_FALSE(sizes.contains(40));
}

}  // namespace
}  // namespace warmalloc::internal
