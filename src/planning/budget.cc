#include "planning/budget.h"

#include <bit>
#include <utility>

namespace warmalloc::internal {
namespace {

std::size_t part_of(std::size_t bytes, double share) {
  return static_cast<std::size_t>(static_cast<double>(bytes) * share);
}

}  // namespace

std::size_t Budget::slack() const {
  const double share = std::max(tuning_.slack, shapes_change_ ? tuning_.slack_for_changing_shapes : 0);
  return std::max({tuning_.least_slack, part_of(need_, share), std::min(earned_, part_of(need_, kMostSlack))});
}

void Budget::charge(double microseconds, std::uint64_t requests) {
  const auto since = static_cast<double>(requests - std::exchange(charged_at_, requests));
  rent_ = std::max(0.0, rent_ - since * kFreeMicrosecondsPerRequest) + microseconds;
  const double gibibytes = static_cast<double>(need_) / kGiB + 10;
  if (rent_ < gibibytes * tuning_.rent_ms_per_gib * 1000) return;
  rent_ = 0;
  earned_ = 2 * slack();
}

void Budget::note_plan() {
  rent_ = 0;
  earned_ = 0;
  shapes_change_ = false;
}

void Budget::note_flush() { need_before_flush_ = std::max(need_before_flush_, std::exchange(need_, 0)); }

std::size_t Budget::extent_size(Use use, std::size_t held, std::size_t capacity) const {
  const std::size_t need = std::max(need_, need_before_flush_);
  const std::size_t usual = std::clamp(need / tuning_.extents_in_job, tuning_.extent / 2, tuning_.extent);
  std::size_t size = usual;
  if (use == Use::small_blocks) {
    size = std::min(usual, held / 16);
  } else if (use == Use::plan || is_refilling()) {
    size = std::max(usual, std::min(tuning_.known_extent, need / 256));
  }
  return std::bit_floor(std::min(size, excess(capacity, need) / tuning_.extents_in_margin));
}

}  // namespace warmalloc::internal
