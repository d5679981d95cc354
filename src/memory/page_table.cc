#include "memory/page_table.h"

#include "support/invariant.h"

namespace warmalloc::internal {

void PageTable::erase(Range range) {
  const auto entry = by_end_.find(range.end);
  if (entry->second.is_asleep()) asleep_bytes_ -= entry->second.size;
  by_end_.erase(entry);
}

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

void PageTable::apply(Range range, ExtentEvent event) {
  for (const Range place : places_in(range)) at(place).apply(event);
}

std::vector<Range> PageTable::places_in(Range range) const {
  std::vector<Range> places;
  for_each_in(range, [&](Range place, const Extent& /*extent*/) {
    places.push_back(place);
    return true;
  });
  return places;
}

void PageTable::fill_with_sleep(Range range) {
  RangeSet taken;
  for (const Range place : places_in(range)) taken.append(place);
  taken.for_each_gap(range, [&](Range gap) {
    Extent extent{.size = gap.size()};
    extent.apply(ExtentEvent::slept);
    insert(gap.begin, extent);
    asleep_bytes_ += gap.size();
  });
}

void PageTable::cut_sleep_at(Address address) {
  const auto entry = by_end_.upper_bound(address);
  if (entry == by_end_.end() || entry->second.state != ExtentState::asleep) return;
  const Range place{entry->first - entry->second.size, entry->first};
  if (place.begin >= address) return;
  Extent lower = entry->second;
  lower.size = address - place.begin;
  insert(place.begin, lower);
  at(place).size -= lower.size;
}

std::size_t PageTable::check() const {
  std::size_t asleep = 0;
  std::size_t bytes = 0;
  Address last_end = 0;
  for_each_in(kAllAddresses, [&](Range place, const Extent& extent) {
    expect(place.begin >= last_end, "extents do not overlap");
    expect(extent.state != ExtentState::absent && extent.state != ExtentState::spare, "listed extents are mapped");
    expect(extent.pins == 0 || extent.state != ExtentState::unmapping, "a pinned extent is not unmapped");
    last_end = place.end;
    (extent.is_asleep() ? asleep : bytes) += extent.size;
    return true;
  });
  expect(asleep == asleep_bytes_, "the sleeping extents add up");
  return bytes;
}

}  // namespace warmalloc::internal
