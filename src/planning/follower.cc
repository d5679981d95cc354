#include "planning/follower.h"

namespace warmalloc::internal {

std::optional<std::uint32_t> Follower::locate(std::size_t size, std::size_t live) {
  if (next_ == plan_.length()) {
    next_ = 0;
    // A round that was finished by chance matches says nothing about where live memory stands.
    if (!is_lost()) drift_ = live - plan_[0].live_before;
  }
  const bool size_matches = plan_[next_].size == size;
  if (size_matches && (streak_ > 0 || plan_[next_].live_before == live - drift_)) return next_;
  if (const auto in_step = plan_.find(size, live - drift_)) return next_ / plan_.period() * plan_.period() + *in_step;
  return size_matches ? std::optional(next_) : std::nullopt;
}

void Follower::note(std::optional<std::uint32_t> index, bool as_planned) {
  if (index) next_ = *index + 1;
  strays_ = streak_ >= kStraysWhenLost ? 0 : strays_ + (index ? 0 : 1);
  streak_ = as_planned ? streak_ + 1 : 0;
}

}  // namespace warmalloc::internal
