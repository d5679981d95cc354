#include "memory/page_table.h"

#include "support/invariant.h"

namespace warmalloc::internal {

bool PageTable::has_movable(Range range) const {
  bool found = false;
  for_each_movable(range, [&](Range /*place*/, const Extent& /*extent*/) { return !(found = true); });
  return found;
}

void PageTable::pin(Range range, bool pinned) {
  for (auto entry = by_end_.upper_bound(range.begin);
       entry != by_end_.end() && entry->first - entry->second.size < range.end; ++entry) {
    std::uint32_t& pins = entry->second.pins;
    pins = pinned ? pins + 1 : pins - 1;
  }
}

std::size_t PageTable::check() const {
  std::size_t bytes = 0;
  Address last_end = 0;
  for_each_in(kAllAddresses, [&](Range place, const Extent& extent) {
    expect(place.begin >= last_end, "extents do not overlap");
    expect(extent.state != ExtentState::absent && extent.state != ExtentState::spare, "listed extents are mapped");
    expect(extent.pins == 0 || extent.state != ExtentState::unmapping, "a pinned extent is not unmapped");
    last_end = place.end;
    bytes += extent.size;
    return true;
  });
  return bytes;
}

}  // namespace warmalloc::internal
