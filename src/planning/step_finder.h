// Finds the step that a job repeats, from its requests alone.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "placement/range_set.h"
#include "planning/history.h"

namespace warmalloc::internal {

// A copy of a history, oldest first.
using Snapshot = std::span<const Request>;

// The history's last `period` requests, which have been made before in the same order.
struct Step {
  // No block that lives longer than this many periods is planned.
  static constexpr std::size_t kMaxStepsLived = 2;

  std::size_t period = 0;
  std::size_t coverage = 0;  // How many of the last requests follow the pattern.
  // For each of the step's requests, oldest first. 0 where it has not been seen to be short and regular.
  std::vector<std::size_t> lifetimes;

  std::size_t longest_lifetime() const { return *std::max_element(lifetimes.begin(), lifetimes.end()); }
  std::size_t irregular() const { return std::count(lifetimes.begin(), lifetimes.end(), 0); }
};

// The least and the most bytes that were live during the last `count` requests.
Range live_range(Snapshot history, std::size_t count);

// Takes the period that explains the longest stretch of the history, and not the shortest one, which would be a layer
// or a micro-batch. That stretch must be at least `min_repeats` periods and `min_coverage` requests long. Only a
// closed step is found: one whose blocks all have regular lifetimes, so that it leaves none behind.
// Among periods that explain equally much, `marked_period` comes first: the length of the last step that was marked.
std::optional<Step> find_step(Snapshot history, double min_repeats, std::size_t min_coverage,
                              std::size_t marked_period = 0);

}  // namespace warmalloc::internal
