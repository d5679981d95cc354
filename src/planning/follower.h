// Where in its plan a job is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "planning/plan.h"
#include "planning/tuning.h"

namespace warmalloc::internal {

class Follower {
 public:
  // `next` is the entry that is expected now.
  Follower(const Plan& plan, std::size_t next) : next_(static_cast<std::uint32_t>(next)), plan_(plan) {}

  // For the fast path. At the end of a round this is the plan's length.
  std::uint32_t next() const { return next_; }
  void move_to(std::uint32_t index) { next_ = index; }

  // Which entry a request is, given the live bytes before it. Asking twice gives the same answer.
  std::optional<std::uint32_t> locate(std::size_t size, std::size_t live);
  // Whether the request is one of the plan's, wherever the job was thought to be.
  bool recognises(std::size_t size, std::size_t live) const { return plan_.find(size, live - drift_).has_value(); }
  // Books a request that missed the fast path: the entry that it was, if any, and whether it went as planned.
  void note(std::optional<std::uint32_t> index, bool as_planned);

  // Whether the job has gone off to do something else.
  bool is_lost() const { return strays_ >= kStraysWhenLost; }
  // Requests in a row that went as planned.
  std::size_t streak() const { return streak_; }
  void cap_streak(std::size_t most) { streak_ = std::min(streak_, most); }

 private:
  std::uint32_t next_;
  const Plan& plan_;
  std::size_t drift_ = 0;  // Live bytes now, less those when the plan was made; wraps around if negative.
  std::size_t streak_ = 0;
  std::size_t strays_ = 0;  // Requests that were not in the plan, since the last good streak.
};

}  // namespace warmalloc::internal
