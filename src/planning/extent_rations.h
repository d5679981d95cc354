// Extents of other sizes than a cell, and the bounds on what they may cost.
#pragma once

#include <algorithm>
#include <cstddef>

#include "planning/tuning.h"

namespace warmalloc::internal {

// The largest divisor of a cell, in whole pages, that suits a device with `margin` bytes above the job's peak.
inline std::size_t extent_size(std::size_t cell, std::size_t page, std::size_t margin) {
  std::size_t size = cell;
  while (size > page && (size > margin / kExtentsInMargin || cell % size != 0)) size -= page;
  return size;
}

class ExtentRations {
 public:
  explicit ExtentRations(const Tuning& tuning) : tuning_(tuning) {}

  // *Fine* extents are smaller than a cell. A driver call costs the same for any size, so a job earns a few fine
  // extents for each cell that it comes to, and one that maps its memory again and again has to go back to whole cells.
  void earn(std::size_t fresh_cells) { cells_ += fresh_cells; }
  bool take_fine_extents(std::size_t count) {
    if (fine_extents_ / tuning_.fine_extents_per_cell > cells_) return false;
    fine_extents_ += count;
    return true;
  }

  // Whether a block of `size` may leave `bytes` unused in order to have an extent to itself.
  bool take_padding(std::size_t bytes, std::size_t size) {
    padding_ = std::min(kMostPadding, padding_ + size / kPaddingPart);
    if (bytes > padding_) return false;
    padding_ -= bytes;
    return true;
  }

  // Whether an oversize extent has been evicted since the cache was last emptied. A new one would probably be too.
  bool huge_blocks_come_and_go() const { return has_evicted_oversize_; }
  void note_oversize_evicted() { has_evicted_oversize_ = true; }

  bool cache_is_emptied_often() const { return times_emptied_ > 1; }
  void note_cache_emptied() {
    has_evicted_oversize_ = false;
    ++times_emptied_;
  }

 private:
  const Tuning& tuning_;
  std::size_t cells_ = 0;
  std::size_t fine_extents_ = 0;
  std::size_t padding_ = kMostPadding;
  std::size_t times_emptied_ = 0;
  bool has_evicted_oversize_ = false;
};

}  // namespace warmalloc::internal
