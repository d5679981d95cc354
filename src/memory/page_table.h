// Which extent is mapped where.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/inlined_vector.h"
#include "memory/extent.h"
#include "placement/range_set.h"
#include "support/units.h"

namespace warmalloc::internal {

// Extents lie on a grid of *cells*, counted from the start of each range of addresses. A cell has the size of the
// handles of PyTorch's expandable segments, so that a live block pins no more memory here than there. An extent that is
// larger than a cell is *oversize*, and is meant for a single block.
class PageTable {
 public:
  explicit PageTable(std::size_t page_size)
      : page_size_(page_size), cell_size_(std::max(page_size, round_down(20 * kMiB, page_size))) {}

  std::size_t cell_size() const { return cell_size_; }
  bool is_oversize(Range place) const { return place.size() > cell_size_; }
  Range pages_around(Range range) const {
    return {round_down(range.begin, page_size_), round_up(range.end, page_size_)};
  }
  Range pages_within(Range range) const {
    return {round_up(range.begin, page_size_), round_down(range.end, page_size_)};
  }

  // The addresses that have an extent. Those of a sleeping one count too, though they have no memory just now.
  const RangeSet& mapped() const { return mapped_; }
  // The same less the oversize extents: any block may lie here.
  const RangeSet& backed() const { return backed_; }
  // The bytes of the pages under `range` that have no extent.
  std::size_t missing(Range range) const { return pages_around(range).size() - mapped_.count(pages_around(range)); }
  // The oversize extents that a block at `range` would use only a part of, and so pin. Only its ends can have one.
  absl::InlinedVector<Range, 2> oversize_split_by(Range range) const;

  void insert(Address address, const Extent& extent);
  void erase(Range range);
  // `range` is exactly an extent's.
  Extent& at(Range range) { return by_end_.at(range.end); }

  // Visits the extents that overlap `range`, lowest first, with their addresses, until `visit` returns false.
  template <class Visit>
  void for_each_in(Range range, const Visit& visit) const {
    for (auto entry = by_end_.upper_bound(range.begin); entry != by_end_.end(); ++entry) {
      const Range place{entry->first - entry->second.size, entry->first};
      if (place.begin >= range.end || !visit(place, entry->second)) return;
    }
  }

  // The same for those that lie wholly within `range` and may be unmapped, or are asleep, highest first.
  template <class Visit>
  void for_each_movable(Range range, const Visit& visit) const {
    for (auto entry = by_end_.upper_bound(range.end); entry != by_end_.begin();) {
      const auto& [end, extent] = *--entry;
      if (end - extent.size < range.begin) return;
      if (extent.is_movable() && !visit(Range{end - extent.size, end}, extent)) return;
    }
  }

  bool is_movable(Range place) const { return by_end_.at(place.end).is_movable(); }
  bool has_extent_within(Range range) const;
  // Adds a hold to every extent that overlaps `range`, or takes one away. See Extent::holds.
  void set_held(Range range, bool is_held);

  // These two are of every extent that overlaps `range`.
  void apply(Range range, ExtentEvent event);
  std::vector<Range> places_in(Range range) const;
  // Enters the parts of `range` that have no extent as asleep.
  void fill_with_sleep(Range range);
  // Makes two of the sleeping extent that `address` lies in, if there is one.
  void cut_sleep_at(Address address);
  std::size_t asleep_bytes() const { return asleep_bytes_; }

  // Returns the bytes of all extents that are awake.
  std::size_t check() const;

 private:
  std::size_t page_size_;
  std::size_t cell_size_;
  absl::btree_map<Address, Extent> by_end_;
  RangeSet mapped_;
  RangeSet backed_;
  std::size_t asleep_bytes_ = 0;
};

constexpr Range kAllAddresses{0, SIZE_MAX};

}  // namespace warmalloc::internal
