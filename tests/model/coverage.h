// What programs reached, so that a test can tell a clean run from an empty one.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"

namespace warmalloc::model {

// X(member)
#define WARMALLOC_COVERAGE_COUNTS(X) \
  X(programs)                        \
  X(operations)                      \
  X(allocations)                     \
  X(captured_allocations)            \
  X(reuses_under_own_work)           \
  X(per_thread_allocations)          \
  X(hand_overs)                      \
  X(pending_frees)                   \
  X(frees_while_shared)              \
  X(streams_destroyed)               \
  X(out_of_memory_errors)            \
  X(device_errors)                   \
  X(shutdowns)                       \
  X(captures_by_other_thread)        \
  X(routed_allocations)              \
  X(restored_blocks)                 \
  X(pools_used_anywhere)             \
  X(contested_refusals)              \
  X(requests_beside_stuck_streams)   \
  X(waits_for_stuck_streams)         \
  X(stream_waits)                    \
  X(interleavings)                   \
  X(driver_calls)                    \
  X(waits)                           \
  X(pages_moved)                     \
  X(growths_on_host)                 \
  X(plans_made)                      \
  X(planned_requests)                \
  X(plans_left)                      \
  X(plans_rejoined)

struct Coverage {
#define WARMALLOC_DECLARE_COUNT(member) std::uint64_t member = 0;
  WARMALLOC_COVERAGE_COUNTS(WARMALLOC_DECLARE_COUNT)
#undef WARMALLOC_DECLARE_COUNT
};

// One count a line.
inline std::string to_string(const Coverage& coverage) {
  std::string text;
#define WARMALLOC_PRINT_COUNT(member) absl::StrAppendFormat(&text, "%-32s%12d\n", #member, coverage.member);
  WARMALLOC_COVERAGE_COUNTS(WARMALLOC_PRINT_COUNT)
#undef WARMALLOC_PRINT_COUNT
  return text;
}

}  // namespace warmalloc::model
