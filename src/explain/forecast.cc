#include "explain/forecast.h"

#include <algorithm>
#include <vector>

#include "explain/growth.h"

namespace warmalloc::internal {
namespace {

// Nobody knows how long a job will run, and many collect results for a while. So growth is expected to go on only for
// this many times as long as it has lasted.
constexpr std::size_t kHorizon = 3;
constexpr std::size_t kLeastMarkedSteps = 10;
// Steps that are guessed may be large layers, such as those with experts. Models have fewer of those than this.
constexpr std::size_t kLeastGuessedSteps = 100;

}  // namespace

Forecast forecast(const RequestLog& log, std::size_t capacity, const Forecast& earlier) {
  std::vector<LiveBlock> survivors;
  for (const RequestLog::Request& request : log.requests) {
    if (request.survivor != 0) survivors.push_back({request.survivor, request.size});
  }
  Steps steps = Steps::marked(log);
  Growth growth = steps.growth_of(survivors);
  const bool are_marked = growth.steps != 0;
  if (!are_marked) {
    steps = Steps::guessed(log);
    growth = steps.growth_of(survivors);
  }

  Forecast next{.room = excess(capacity, log.peak(steps.recent(), log.requests.size()))};
  if (growth.steps == 0 || growth.may_be_layers) return next;

  const std::size_t level = steps.last().live;
  next.per_step = growth.bytes / growth.steps;
  next.start = std::min(excess(level, growth.bytes), earlier.per_step != 0 ? earlier.start : level);
  next.steps_seen = (level - next.start) / next.per_step;
  next.steps_left = next.room / next.per_step;
  next.is_alarming = next.steps_seen >= (are_marked ? kLeastMarkedSteps : kLeastGuessedSteps) &&
                     next.steps_left <= kHorizon * next.steps_seen;
  return next;
}

}  // namespace warmalloc::internal
