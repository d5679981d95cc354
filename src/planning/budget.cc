#include "planning/budget.h"

#include <bit>
#include <cmath>
#include <utility>

namespace warmalloc::internal {
namespace {

std::size_t part_of(std::size_t bytes, double share) {
  return static_cast<std::size_t>(static_cast<double>(bytes) * share);
}

}  // namespace

std::size_t Budget::slack(bool shapes_change) const {
  const double share = shapes_change ? tuning_.slack_for_changing_shapes : 0;
  return std::max({tuning_.least_slack, part_of(need_, share), std::min(earned_, part_of(need_, kMostSlack))});
}

// A job that is still growing has to move, which says nothing of how it will go on.
void Budget::note_need(std::size_t bytes) {
  need_ = std::max(need_, bytes);
  if (need_ <= need_when_earned_ + need_when_earned_ / kRegrowthPart) return;
  need_when_earned_ = need_;
  earned_ = 0;
}

void Budget::charge(double microseconds, std::size_t budget) {
  const double gibibytes = static_cast<double>(need_) / kGiB + kRentBaseGibibytes;
  earned_ =
      part_of(budget - need_, std::exp2(std::min(1.0, microseconds / (gibibytes * tuning_.rent_ms_per_gib * 1000))));
}

void Budget::note_flush() { need_before_flush_ = std::max(need_before_flush_, std::exchange(need_, 0)); }

std::size_t Budget::extent_size(Use use, std::size_t held, std::size_t capacity, bool is_steady) const {
  const std::size_t need = greatest_need();
  const std::size_t usual = std::clamp(need / tuning_.extents_in_job, tuning_.extent / 2, tuning_.extent);
  std::size_t size = usual;
  if (use == Use::small_blocks) {
    size = std::min(usual, tuning_.small_bites
                               ? std::max({held / kSmallHeapPart, need / kSmallExtentPart, is_steady ? usual / 2 : 0})
                               : 0);
  } else if (use == Use::plan || is_refilling()) {
    // What is mapped anew after each flush is worth large extents however small the job is.
    const std::size_t least = !has_flushed() ? usual : use == Use::plan ? tuning_.known_extent : tuning_.extent;
    size = std::max(least, std::min(tuning_.known_extent, need / kKnownExtentPart));
  }
  // A plan fills its extents, so only what strays into them can pin one.
  const std::size_t margin = use == Use::plan ? excess(capacity, need) / kPlanExtentsInMargin
                                              : excess(capacity, need_) / tuning_.extents_in_margin;
  return std::bit_floor(std::min(size, margin));
}

std::size_t Budget::extent_size_for_weights(std::size_t loaded) const {
  return std::bit_floor(std::min(tuning_.weight_extent, loaded / kKnownExtentPart));
}

}  // namespace warmalloc::internal
