#include "strategy/planned/budget.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/units.h"

namespace warmalloc::internal {
namespace {

constexpr std::array kSlack = {0.002, 0.01, 0.013, 0.03, 0.06, 0.12, 0.25};
// Page boundaries alone cost a small job this much.
constexpr std::size_t kMinSlack = 24 * kMiB;

// Pressure is a count of busy cycles that fades with each cycle.
constexpr double kFading = 0.9;
constexpr double kPressureLimit = 2.5;
// Until warmup ends, the calls may be those of a long first step, with many micro-batches.
constexpr double kPatientPressureLimit = 9;

}  // namespace

std::size_t Budget::bytes(std::size_t peak_live) const {
  return peak_live + std::max(kMinSlack, static_cast<std::size_t>(static_cast<double>(peak_live) * kSlack[level_]));
}

void Budget::turn(std::size_t live, std::size_t peak_live) {
  extreme_ = live;
  rising_ = !rising_;
  if (rising_) end_cycle(peak_live);
}

void Budget::end_cycle(std::size_t peak_live) {
  const bool grew = peak_live > std::exchange(last_peak_, peak_live) + 2 * kMiB;
  cycles_at_peak_ = grew ? 0 : std::min(cycles_at_peak_ + 1, 2);
  pressure_ *= kFading;
  if (std::exchange(busy_, false) && cycles_at_peak_ == 2) ++pressure_;
  if (pressure_ < (settled_ ? kPressureLimit : kPatientPressureLimit)) return;
  level_ = std::min(level_ + 1, kSlack.size() - 1);
  pressure_ -= 1;
}

void Budget::expect_changing_shapes() { level_ = std::max<std::size_t>(level_, 1); }

}  // namespace warmalloc::internal
