// Whether a job's warmup is over.
#pragma once

#include <cstddef>
#include <cstdint>

#include "planning/tuning.h"

namespace warmalloc::internal {

enum class JobState : std::uint8_t {
  learning,
  held,     // In warmup until the user says otherwise.
  settled,  // Found to have settled.
  told,     // Settled by the user's word, so less evidence of a step will do.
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

constexpr bool is_warmup(JobState state) { return state == JobState::learning || state == JobState::held; }

// Tells when live memory has stopped rising: its peak has held for several times as long as it took to get there.
class PeakWatch {
 public:
  bool has_held(std::size_t peak, std::uint64_t requests) {
    if (peak > peak_ + peak_ / 32) {
      peak_ = peak;
      rose_at_ = requests;
    }
    return requests >= kManyRepeats * rose_at_ + kAmpleCoverage / 4;
  }

 private:
  std::size_t peak_ = 0;
  std::uint64_t rose_at_ = 0;
};

}  // namespace warmalloc::internal
