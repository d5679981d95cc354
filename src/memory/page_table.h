// Which extent is mapped where.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "memory/extent.h"
#include "placement/range_set.h"
#include "support/units.h"

namespace warmalloc::internal {

// Extents lie on a grid of *cells*, counted from the start of each range of addresses. A cell has the size of the
// handles of PyTorch's expandable segments, so that a live block pins no more memory here than there. An extent that is
// larger than a cell is *oversize*, and is meant for a single block.
class PageTable {
 public:
  struct ByEnd {
    bool operator()(Range one, Range other) const { return one.end < other.end; }
  };
  using Extents = absl::btree_map<Range, Extent, ByEnd>;  // By their *places*, the addresses at which they lie.

  // Neighbours in the table. An insertion or an erasure invalidates it.
  struct Slice {
    Extents::const_iterator begin() const { return first; }
    Extents::const_iterator end() const { return past_last; }

    Extents::const_iterator first;
    Extents::const_iterator past_last;
  };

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
  // The part of those whose extents are not oversize, so that any block may lie there.
  const RangeSet& in_cells() const { return in_cells_; }
  // The bytes of the pages under `range` that have no extent.
  std::size_t missing(Range range) const { return pages_around(range).size() - mapped_.count(pages_around(range)); }
  // The oversize extents that a block at `range` would use only a part of, and so pin. Only its ends can have one.
  absl::InlinedVector<Range, 2> oversize_split_by(Range range) const;

  void insert(Address address, const Extent& extent);
  void erase(Range place);
  // `place` is exactly an extent's.
  Extent& at(Range place) { return extents_.at(place); }

  // The extents that overlap `range`, lowest first.
  Slice extents_in(Range range) const;
  // Visits those that lie wholly within `range` and may be unmapped, or are asleep, highest first, until `visit`
  // returns false.
  template <class Visit>
  void for_each_movable(Range range, const Visit& visit) const {
    for (auto entry = first_past(range.end); entry != extents_.begin();) {
      const auto& [place, extent] = *--entry;
      if (place.begin < range.begin || (extent.is_movable() && !visit(place, extent))) return;
    }
  }

  // How many bytes of `range` lie on extents that `matters` accepts.
  std::size_t count(Range range, absl::FunctionRef<bool(const Extent&)> matters) const;
  bool is_movable(Range place) const { return extents_.at(place).is_movable(); }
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
  Extents::const_iterator first_past(Address address) const { return extents_.upper_bound(Range{address, address}); }

  std::size_t page_size_;
  std::size_t cell_size_;
  Extents extents_;
  RangeSet mapped_;
  RangeSet in_cells_;
  std::size_t asleep_bytes_ = 0;
};

constexpr Range kAllAddresses{0, SIZE_MAX};

}  // namespace warmalloc::internal
