#include "strategy/planned/budget.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/units.h"

namespace warmalloc::internal {
namespace {

struct Level {
  double slack = 0;           // As a share of the peak.
  double pressure_limit = 0;  // At this much pressure, the next level takes over.
};

// Past the third, memory is being given away, so that takes more evidence.
constexpr std::array<Level, 7> kLevels = {
    {{0.002, 2.5}, {0.01, 2.5}, {0.013, 3.5}, {0.03, 3.5}, {0.06, 3.5}, {0.12, 3.5}, {0.25, 3.5}}};
constexpr std::size_t kLevelForChangingShapes = 1;
// Page boundaries alone cost a small job this much.
constexpr std::size_t kMinSlack = 24 * kMiB;

// Pressure is a count of busy cycles that fades with each cycle.
constexpr double kFading = 0.9;
// Until warmup is ended, the calls may be those of one long step with many micro-batches. They get this long to stop.
constexpr int kBusyCyclesToSettle = 48;

std::size_t with_slack(std::size_t peak_live, const Level& level) {
  return peak_live + std::max(kMinSlack, static_cast<std::size_t>(static_cast<double>(peak_live) * level.slack));
}

}  // namespace

std::size_t Budget::bytes(std::size_t peak_live) const { return with_slack(peak_live, kLevels[level_]); }

std::size_t Budget::most_bytes(std::size_t peak_live) { return with_slack(peak_live, kLevels.back()); }

void Budget::turn(std::size_t live, std::size_t peak_live) {
  extreme_ = live;
  rising_ = !rising_;
  if (rising_) end_cycle(peak_live);
}

// Where the weights dominate, as in inference, live memory never swings far.
void Budget::heed_smaller_swings(std::size_t peak_live) {
  constexpr std::size_t kMostSwingsInPeak = 512;
  swings_in_peak_ = std::min(4 * swings_in_peak_, kMostSwingsInPeak);
  end_cycle(peak_live);
}

void Budget::end_cycle(std::size_t peak_live) {
  ++cycles_;
  since_cycle_ = 0;
  const bool grew = peak_live > std::exchange(last_peak_, peak_live) + 2 * kMiB;
  cycles_at_peak_ = grew ? 0 : std::min(cycles_at_peak_ + 1, 2);
  pressure_ *= kFading;
  // A new peak needs new pages, and the cycle after it may still be putting them in order.
  if (!std::exchange(busy_, false) || cycles_at_peak_ < 2) return;
  ++pressure_;
  busy_cycles_ = std::min(busy_cycles_ + 1, kBusyCyclesToSettle);
  if (!settled_ && busy_cycles_ < kBusyCyclesToSettle) return;
  if (pressure_ < kLevels[level_].pressure_limit) return;
  level_ = std::min(level_ + 1, kLevels.size() - 1);
  pressure_ = std::min(pressure_, kLevels[level_].pressure_limit) - 1;
}

void Budget::expect_changing_shapes() { level_ = std::max(level_, kLevelForChangingShapes); }

}  // namespace warmalloc::internal
