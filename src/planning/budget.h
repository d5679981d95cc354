// How much may be reserved before extents are moved rather than created, and how large new extents are.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "planning/tuning.h"

namespace warmalloc::internal {

// The budget is what the job has needed at once, plus slack. Moving is renting and slack is buying: each move is
// charged its price, and the slack doubles with each fixed sum paid. So a job that keeps moving soon stops, and one
// that hardly moves stays tight.
class Budget {
 public:
  explicit Budget(const Tuning& tuning) : tuning_(tuning) {}

  void note_need(std::size_t bytes);
  // Before the cache was emptied, or since.
  std::size_t greatest_need() const { return std::max(need_, need_before_flush_); }
  std::size_t slack(bool shapes_change) const;
  std::size_t bytes(bool shapes_change) const { return need_ + slack(shapes_change); }

  // For a move that was made to keep within `budget`.
  void charge(double microseconds, std::size_t budget);
  // A new plan should end the moves, so those before it say nothing.
  void note_plan() { earned_ = 0; }
  // The cache has been emptied, and the job will probably need as much again.
  void note_flush();
  bool has_flushed() const { return need_before_flush_ != 0; }
  bool is_refilling() const { return need_ < need_before_flush_; }
  // What counts as needed has changed.
  void forget_need() { need_ = 0; }

  enum class Use { small_blocks, large_blocks, plan };
  // For a heap that has `held` bytes, on a device that can give `capacity` in all. A power of two.
  std::size_t extent_size(Use use, std::size_t held, std::size_t capacity, bool is_steady) const;
  // Within the blocks of a model that is being loaded, of which `loaded` bytes are there. It may be less than the
  // other.
  std::size_t extent_size_for_weights(std::size_t loaded) const;

 private:
  const Tuning& tuning_;
  std::size_t need_ = 0;
  std::size_t need_before_flush_ = 0;
  std::size_t earned_ = 0;  // In bytes, so that slack earned by a small job does not grow with the job.
  std::size_t need_when_earned_ = 0;
};

}  // namespace warmalloc::internal
