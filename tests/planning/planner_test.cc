// When the planner searches, and what it asks of a step.
#include "planning/planner.h"

#include <gtest/gtest.h>

#include <array>
#include <optional>
#include <vector>

namespace warmalloc::internal {
namespace {

using enum PlanState;

TEST(PlanStates, FollowThisTable) {
  constexpr std::array kEvents = {PlanEvent::plan_made, PlanEvent::round_kept, PlanEvent::round_missed,
                                  PlanEvent::memory_released, PlanEvent::dropped};
  const std::vector<std::array<PlanState, 6>> rows = {{searching, backing, searching, searching, searching, searching},
                                                      {backing, backing, following, diverted, backing, searching},
                                                      {following, backing, following, diverted, backing, searching},
                                                      {diverted, backing, following, diverted, diverted, searching}};
  for (const auto& row : rows) {
    for (std::size_t event = 0; event < kEvents.size(); ++event) {
      EXPECT_EQ(transition(row[0], kEvents[event]), row[event + 1]);
    }
  }
}

class PlannerTest : public testing::Test {
 protected:
  static constexpr std::size_t kLength = 320;

  // Makes requests until a review is due, and holds it.
  std::optional<StepCriteria> round(std::size_t misses = 0, bool grows = false) {
    for (; misses > 0; --misses) planner.note_unplanned();
    if (grows) planner.note_growth();
    while (!planner.review_is_due(now)) now = now + 1;
    return planner.review(now, now - Serial{});
  }

  void follow_a_plan() {
    planner.install(now, kLength);
    round();
  }

  Planner planner;
  Serial now{};
};

TEST_F(PlannerTest, SearchesEverMoreRarelyWhileThereIsNoPlan) {
  std::size_t searches = 0;
  while (now < Serial{100'000}) searches += round() ? 1 : 0;
  EXPECT_EQ(planner.state(), searching);
  EXPECT_GE(searches, 20U);
  EXPECT_LE(searches, 40U);
}

TEST_F(PlannerTest, ExpectsDriverCallsInAPlansFirstRoundButNotLater) {
  planner.install(now, kLength);
  EXPECT_FALSE(round(0, true));
  EXPECT_EQ(planner.state(), following);
  EXPECT_TRUE(round(0, true));
  EXPECT_EQ(planner.state(), diverted);
}

TEST_F(PlannerTest, ToleratesAFewMissesAndComesBackAfterMany) {
  follow_a_plan();
  EXPECT_FALSE(round(10));
  EXPECT_TRUE(round(11));
  EXPECT_FALSE(planner.is_backing_or_following());
  EXPECT_FALSE(round());
  EXPECT_EQ(planner.state(), following);
}

TEST_F(PlannerTest, ExpectsDriverCallsForAWholeRoundAfterTheCacheIsEmptied) {
  follow_a_plan();
  now = now + kLength / 2;
  planner.note_release(now);
  const Serial released_at = now;
  EXPECT_FALSE(round(0, true));
  EXPECT_EQ(now - released_at, kLength);
}

TEST_F(PlannerTest, WantsTwiceTheEvidenceForTheNextPackingUnlessThePlanHasServedLong) {
  planner.note_packing({.period = kLength, .coverage = 2 * kLength, .lifetimes = {}});
  planner.install(now, kLength);
  EXPECT_EQ(round(kLength).value_or(StepCriteria{}).evidence, 4 * kLength);
  for (int count = 0; count < 16; ++count) round();
  EXPECT_EQ(round(kLength).value_or(StepCriteria{.evidence = 1}).evidence, 0U);
}

TEST_F(PlannerTest, SearchesAgainAtTheTroughThatItIsToldOf) {
  now = Serial{10'000};
  round();
  planner.wait_for_trough(now + 7);
  EXPECT_TRUE(round());
  EXPECT_EQ(now, Serial{10'007});
}

TEST_F(PlannerTest, WhenToldReplacesAGoodPlanOnlyByALongerOne) {
  const Tuning tuning;
  EXPECT_EQ(planner.review_when_told(now, 0, tuning).least_period, 0U);
  follow_a_plan();
  EXPECT_EQ(planner.review_when_told(now, kLength, tuning).least_period, kLength + 1);
}

}  // namespace
}  // namespace warmalloc::internal
