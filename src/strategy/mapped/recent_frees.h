// Where a stream has freed memory lately.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>

#include "placement/range_set.h"
#include "support/counters.h"

namespace warmalloc::internal {

// A free block has the tick of its latest part, so a stream that is always at work never seems to finish with it. This
// log tells the parts apart. Its length is fixed, since a free cannot throw.
class RecentFrees {
 public:
  // A launch queue holds about as many kernels.
  static constexpr std::size_t kLength = 1024;

  // What was freed before has a tick no later than `now`.
  explicit RecentFrees(Tick now) : forgotten_(now), newest_(now) {}

  void note(Range range, Tick tick) noexcept {
    Free& oldest = frees_[count_++ % kLength];
    forgotten_ = std::max(forgotten_, oldest.tick);
    oldest = {range, tick};
    if (tick > newest_) bytes_at_newest_ = 0;
    newest_ = std::max(newest_, tick);
    if (tick == newest_) bytes_at_newest_ += range.size();
  }

  // The bytes that have been freed with the stream's open tick, `now`, and so have no fence yet.
  std::size_t unfenced_bytes(Tick now) const { return now == newest_ ? bytes_at_newest_ : 0; }

  // All that was freed after `tick`. Nothing if the log does not reach back that far.
  std::optional<RangeSet> after(Tick tick) const {
    if (forgotten_ > tick) return std::nullopt;
    RangeSet ranges;
    for (const Free& free : frees_) {
      if (free.tick > tick) ranges.add(free.range);
    }
    return ranges;
  }

 private:
  struct Free {
    Range range;
    Tick tick{};
  };

  Tick forgotten_;  // The latest of the frees that are not in the log.
  Tick newest_;
  std::size_t bytes_at_newest_ = 0;
  std::size_t count_ = 0;
  std::array<Free, kLength> frees_;
};

}  // namespace warmalloc::internal
