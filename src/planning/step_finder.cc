#include "planning/step_finder.h"

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "planning/tuning.h"

namespace warmalloc::internal {
namespace {

// The Z-function of the sizes, newest first: for each shift, how many of the last requests match those that far back.
std::vector<std::uint32_t> matches_by_shift(Snapshot history) {
  const std::size_t count = history.size();
  const auto size_ago = [&](std::size_t age) { return history[history.size() - 1 - age].size; };
  std::vector<std::uint32_t> matches(count);
  for (std::size_t shift = 1, left = 0, right = 0; shift < count; ++shift) {
    std::size_t length = shift < right ? std::min<std::size_t>(right - shift, matches[shift - left]) : 0;
    while (shift + length < count && size_ago(length) == size_ago(shift + length)) ++length;
    matches[shift] = static_cast<std::uint32_t>(length);
    if (shift + length > right) std::tie(left, right) = std::tuple(shift, shift + length);
  }
  return matches;
}

// The lifetime that the block of request `serial` and those of its last few repeats agree on, or 0 if they do not.
std::size_t regular_lifetime(Snapshot history, std::size_t serial, const Step& step, std::size_t tolerance) {
  // A job's first round often differs, so the oldest repeat is left out where there are enough others.
  const std::size_t trusted = std::clamp(2 * step.period, step.coverage - step.period, step.coverage);
  const std::size_t oldest_age = std::min(trusted, kRepeatsToConsult * step.period);
  std::size_t shortest = SIZE_MAX;
  std::size_t longest = 0;
  std::size_t oldest_live = 0;
  for (std::size_t age = history.size() - serial; age <= oldest_age; age += step.period) {
    const std::size_t lifetime = history[history.size() - age].lifetime;
    if (lifetime == 0) {
      oldest_live = age;
    } else {
      shortest = std::min(shortest, lifetime);
      longest = std::max(longest, lifetime);
    }
  }
  const bool regular = longest >= oldest_live && longest - shortest <= tolerance;
  return regular && longest <= Step::kMaxStepsLived * step.period ? longest : 0;
}

// Whether live memory is about where it was a period ago. A job's layers repeat too, but live memory climbs or falls
// through them.
bool comes_full_circle(Snapshot history, std::size_t period) {
  const std::size_t now = history[history.size() - 1].live_before;
  const std::size_t before = history[history.size() - 1 - period].live_before;
  return std::max(now, before) - std::min(now, before) <= live_range(history, period).size() / kLevelPart;
}

Step learn_lifetimes(Snapshot history, std::size_t period, std::size_t coverage, std::size_t tolerance) {
  Step step{.period = period, .coverage = coverage, .lifetimes = {}};
  for (std::size_t serial = history.size() - period; serial < history.size(); ++serial) {
    step.lifetimes.push_back(regular_lifetime(history, serial, step, tolerance));
  }
  return step;
}

// Micro-batches have the same sizes, but the first one's gradients live on. Only the whole step has regular lifetimes.
Step most_regular_multiple(Snapshot history, std::size_t period, std::size_t coverage, std::size_t tolerance) {
  Step base = learn_lifetimes(history, period, coverage, tolerance);
  for (std::size_t times = 2; base.irregular() > 0 && times <= std::min(kMostMultiples, coverage / period / 2);
       ++times) {
    Step step = learn_lifetimes(history, times * period, coverage, tolerance);
    if (step.irregular() == 0 && step.longest_lifetime() <= step.period) return step;
  }
  return base;
}

}  // namespace

Range live_range(Snapshot history, std::size_t count) {
  Range range{SIZE_MAX, 0};
  for (const Request& request : history.last(count))
    range = hull(range, {request.live_before, request.live_before + request.size});
  return range;
}

std::optional<Step> find_step(Snapshot history, double min_repeats, std::size_t min_coverage,
                              std::size_t marked_period) {
  struct Candidate {
    std::size_t coverage = 0;
    bool level = false;  // Live memory is where it was a period ago.
    std::size_t period = 0;
  };
  const std::vector<std::uint32_t> matches = matches_by_shift(history);
  std::vector<Candidate> candidates;
  for (std::size_t period = 1; period < matches.size(); ++period) {
    const std::size_t coverage = period + matches[period];
    if (coverage < min_coverage || static_cast<double>(coverage) < min_repeats * static_cast<double>(period)) continue;
    const bool level = history[history.size() - 1].live_before == history[history.size() - 1 - period].live_before;
    candidates.push_back({coverage, level, period});
  }

  // Multiples of a period cover the same stretch. The shortest over which live memory is level is the likeliest; but
  // garbage collection or a growing log can keep it from ever being so.
  const auto first_untried =
      candidates.begin() + static_cast<std::ptrdiff_t>(std::min(kMostPeriods, candidates.size()));
  std::partial_sort(candidates.begin(), first_untried, candidates.end(), [&](const Candidate& a, const Candidate& b) {
    return std::tuple(a.coverage, a.period == marked_period, a.level, b.period) >
           std::tuple(b.coverage, b.period == marked_period, b.level, a.period);
  });
  for (auto candidate = candidates.begin(); candidate != first_untried; ++candidate) {
    if (!comes_full_circle(history, candidate->period)) continue;
    // Lifetimes that differ by whole steps are irregular, however many steps the candidate spans.
    std::size_t shortest = 1;
    while (shortest + matches[shortest] < candidate->coverage) ++shortest;
    Step step = most_regular_multiple(history, candidate->period, candidate->coverage, shortest / 2);
    if (step.irregular() > 0) continue;
    // Blocks that outlive several steps have been seen to die too seldom to be trusted.
    if (step.period > shortest && step.longest_lifetime() > step.period) continue;
    return step;
  }
  return std::nullopt;
}

}  // namespace warmalloc::internal
