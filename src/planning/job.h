// Whether a job's warmup is over.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "planning/tuning.h"

namespace warmalloc::internal {

enum class JobState : std::uint8_t {
  learning,  // In warmup until the job is found to have settled.
  held,      // In warmup until the user says otherwise.
  settled,   // A plan has been made, or the peak of live memory has held.
  told,      // Settled by the user's word, so less evidence of a step will do.
};

enum class JobEvent : std::uint8_t { warmup_on, warmup_off, plan_made, peak_held };

constexpr JobState transition(JobState state, JobEvent event) {
  switch (event) {
    case JobEvent::warmup_on: return JobState::held;
    case JobEvent::warmup_off: return JobState::told;
    case JobEvent::plan_made:
    case JobEvent::peak_held: return state == JobState::learning ? JobState::settled : state;
  }
  return state;
}

// Tells when live memory has stopped rising: its peak has hardly moved for a few times as long as it took to get there,
// or, as shapes that change keep setting records, has not doubled for many times as long.
class PeakWatch {
 public:
  bool has_held(std::size_t peak, std::uint64_t requests) {
    if (peak > level_.peak + level_.peak / kLevelPart) level_ = {peak, requests};
    if (peak > 2 * order_.peak) order_ = {peak, requests};
    return requests >=
           kLeastRequestsToSettle + kManyRepeats * std::min(level_.requests, kDoublingPatience * order_.requests);
  }

 private:
  struct Rise {
    std::size_t peak = 0;
    std::uint64_t requests = 0;
  };

  Rise level_;  // When the peak last rose noticeably.
  Rise order_;  // When it last doubled.
};

}  // namespace warmalloc::internal
