// How much may be reserved before pages are moved rather than created.
#pragma once

#include <cstddef>
#include <cstdint>

namespace warmalloc::internal {

// The budget is the peak of live memory plus some slack. Slack starts tiny. Where the driver keeps being called
// although the job has stopped growing, it is raised until the calls stop, which buys speed with memory.
//
// Nobody tells us where steps end, so a *cycle*, a rise and fall of live memory, stands in for one.
class Budget {
 public:
  std::size_t bytes(std::size_t peak_live) const;
  // With the most slack that is ever given.
  static std::size_t most_bytes(std::size_t peak_live);

  // Call it as live memory changes, at least at its extremes.
  void observe(std::size_t live, std::size_t peak_live) {
    if (rising_ ? live > extreme_ : live < extreme_) {
      extreme_ = live;
    } else if ((rising_ ? extreme_ - live : live - extreme_) > peak_live / swings_in_peak_) {
      turn(live, peak_live);
    }
    if (++since_cycle_ == kLongestCycle) heed_smaller_swings(peak_live);
  }

  void end_cycle(std::size_t peak_live);
  std::uint64_t cycles() const { return cycles_; }
  void note_driver_calls() { busy_ = true; }
  // Warmup has ended, and the job does not repeat.
  void expect_changing_shapes();
  // Whether calls that go on are a sign of the job's nature, and not of its start.
  void set_settled(bool settled) { settled_ = settled; }
  void start_over() {
    forgive();
    level_ = 0;
  }
  // A new plan should end the calls, so those before it say nothing.
  void forgive() {
    pressure_ = 0;
    busy_cycles_ = 0;
  }

 private:
  static constexpr std::size_t kLongestCycle = 16384;  // In requests.

  void turn(std::size_t live, std::size_t peak_live);
  void heed_smaller_swings(std::size_t peak_live);

  std::size_t swings_in_peak_ = 8;
  std::size_t since_cycle_ = 0;
  std::size_t extreme_ = 0;
  bool rising_ = true;
  bool busy_ = false;
  bool settled_ = false;
  std::size_t level_ = 0;
  std::size_t last_peak_ = 0;
  std::uint64_t cycles_ = 0;
  int cycles_at_peak_ = 0;
  int busy_cycles_ = 0;
  double pressure_ = 0;
};

}  // namespace warmalloc::internal
