// Which extent is mapped where.
#pragma once

#include <cstddef>
#include <vector>

#include "absl/container/btree_map.h"
#include "memory/extent.h"
#include "placement/range_set.h"
#include "support/units.h"

namespace warmalloc::internal {

class PageTable {
 public:
  void insert(Address address, const Extent& extent) { by_end_.emplace(address + extent.size, extent); }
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
      const bool movable =
          (extent.state == ExtentState::mapped || extent.state == ExtentState::asleep) && extent.pins == 0;
      if (movable && !visit(Range{end - extent.size, end}, extent)) return;
    }
  }

  bool has_movable(Range range) const;
  // Pins, or unpins, every extent that overlaps `range`.
  void pin(Range range, bool pinned);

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
  absl::btree_map<Address, Extent> by_end_;
  std::size_t asleep_bytes_ = 0;
};

constexpr Range kAllAddresses{0, SIZE_MAX};

}  // namespace warmalloc::internal
