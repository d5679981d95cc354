// Runs a trace through an allocator and reports what it cost.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "warmalloc/export.h"
#include "warmalloc/options.h"
#include "warmalloc/stats.h"
#include "warmalloc/trace.h"

namespace warmalloc {

struct ReplaySettings {
  static constexpr std::size_t kUntilWaitedFor = std::numeric_limits<std::size_t>::max();

  std::optional<int> gpu = std::nullopt;        // Replay on this GPU, not on the simulator.
  std::size_t capacity = std::size_t{1} << 40;  // Of the simulator.
  // Unless 0, simulated work touches every block and finishes between `lag` and twice `lag` events later.
  // Memory that is unmapped, or handed to another stream, under such work fails the replay.
  std::size_t lag = 0;
  std::size_t timeline_points = 0;  // At most this many.
  std::function<void(double share_done)> progress = nullptr;
};

// Counts are the step's own. A call of set_warmup between two steps belongs to the later one.
struct ReplayStep {
  std::size_t max_requested = 0;
  std::size_t reserved = 0;  // At its end.
  std::uint64_t driver_calls = 0;
  std::uint64_t waits = 0;
  std::uint64_t pages_moved = 0;
  bool warming = false;  // In warmup, or up to the end of the first whole step after it.
  bool settled = false;  // Not warming, and neither it nor the step before raised the live peak by more than 2 MiB.

  bool busy() const noexcept { return driver_calls > 0 || waits > 0; }
};

// The peaks over the events since the previous point, up to but not including `event`.
struct TimelinePoint {
  std::size_t event = 0;
  std::size_t requested = 0;
  std::size_t reserved = 0;
};

struct ReplayResult {
  bool completed = true;      // If not, it stopped at the first request that ran out of memory,
  std::string out_of_memory;  // with this message.
  std::size_t events = 0;     // How many were replayed.

  Stats stats;                            // After the last of them.
  std::optional<std::size_t> warmup_end;  // The event at which warmup first ended,
  Stats stats_at_warmup_end;              // and the statistics just after it.

  std::vector<ReplayStep> steps;  // Empty for a trace that marks none.
  std::size_t settled_steps = 0;
  std::size_t busy_steps = 0;  // Among the settled ones.

  std::vector<TimelinePoint> timeline;
  std::vector<PlanInfo> plans;  // Those in force at the end.
};

// Makes a device and an allocator of its own, and ignores `options.trace`. The trace's streams are permanent.
// Throws Error(device_failure) if the simulator catches a misuse, and Error(invalid_trace) for events that do not
// fit together.
WARMALLOC_API ReplayResult replay(const Trace& trace, const Options& options, const ReplaySettings& settings = {});

}  // namespace warmalloc
