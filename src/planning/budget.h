// How much may be reserved before extents are moved rather than created, and how large new extents are.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "planning/tuning.h"

namespace warmalloc::internal {

// The budget is what the job has needed at once, plus slack. Moving is renting and slack is buying: each move is
// charged its price, and once enough has been paid the slack doubles. So a job that keeps moving soon stops, and one
// that hardly moves stays tight.
class Budget {
 public:
  explicit Budget(const Tuning& tuning) : tuning_(tuning) {}

  void note_need(std::size_t bytes) { need_ = std::max(need_, bytes); }
  std::size_t need() const { return need_; }
  std::size_t slack() const;
  std::size_t bytes() const { return need_ + slack(); }

  // `requests` is how many the job has made so far.
  void charge(double microseconds, std::uint64_t requests);
  void expect_changing_shapes() { shapes_change_ = true; }
  // A new plan should end the moves, so those before it say nothing.
  void note_plan();
  // The cache has been emptied, and the job will probably need as much again.
  void note_flush();
  bool has_flushed() const { return need_before_flush_ != 0; }
  bool is_refilling() const { return need_ < need_before_flush_; }
  // What counts as needed has changed.
  void forget_need() { need_ = 0; }

  enum class Use { small_blocks, large_blocks, plan };
  // For a heap that has `held` bytes, on a device that can give `capacity` in all. A power of two.
  std::size_t extent_size(Use use, std::size_t held, std::size_t capacity) const;

 private:
  const Tuning& tuning_;
  std::size_t need_ = 0;
  std::size_t need_before_flush_ = 0;
  std::size_t earned_ = 0;  // In bytes, so that slack earned by a small job does not grow with the job.
  double rent_ = 0;
  std::uint64_t charged_at_ = 0;
  bool shapes_change_ = false;
};

}  // namespace warmalloc::internal
