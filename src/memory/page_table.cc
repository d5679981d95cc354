#include "memory/page_table.h"

#include "support/invariant.h"

namespace warmalloc::internal {

absl::InlinedVector<Range, 2> PageTable::oversize_split_by(Range range) const {
  absl::InlinedVector<Range, 2> split;
  if (std::size_t hint = 0; backed_.contains(range, hint)) return split;
  for (const Address edge : {range.begin, range.end - 1}) {
    for_each_in({edge, edge + 1}, [&](Range place, const Extent& /*extent*/) {
      const bool is_listed = !split.empty() && split.back().begin == place.begin;
      if (is_oversize(place) && !pages_around(range).contains(place) && !is_listed) split.push_back(place);
      return false;
    });
  }
  return split;
}

void PageTable::insert(Address address, const Extent& extent) {
  const Range place{address, address + extent.size};
  by_end_.emplace(place.end, extent);
  mapped_.add(place);
  if (!is_oversize(place)) backed_.add(place);
  if (extent.is_asleep()) asleep_bytes_ += extent.size;
}

void PageTable::erase(Range range) {
  const auto entry = by_end_.find(range.end);
  if (entry->second.is_asleep()) asleep_bytes_ -= entry->second.size;
  by_end_.erase(entry);
  mapped_.remove(range);
  if (!is_oversize(range)) backed_.remove(range);
}

bool PageTable::has_extent_within(Range range) const {
  bool found = false;
  if (range.size() < page_size_) return found;
  for_each_in(range, [&](Range place, const Extent& /*extent*/) { return !(found = range.contains(place)); });
  return found;
}

void PageTable::set_held(Range range, bool is_held) {
  for (auto entry = by_end_.upper_bound(range.begin);
       entry != by_end_.end() && entry->first - entry->second.size < range.end; ++entry) {
    std::uint32_t& holds = entry->second.holds;
    holds = is_held ? holds + 1 : holds - 1;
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
  });
}

void PageTable::cut_sleep_at(Address address) {
  const auto entry = by_end_.upper_bound(address);
  if (entry == by_end_.end() || entry->second.state != ExtentState::asleep) return;
  const Range place{entry->first - entry->second.size, entry->first};
  if (place.begin >= address) return;
  erase(place);
  fill_with_sleep({place.begin, address});
  fill_with_sleep({address, place.end});
}

std::size_t PageTable::check() const {
  std::size_t asleep = 0;
  std::size_t bytes = 0;
  Address last_end = 0;
  for_each_in(kAllAddresses, [&](Range place, const Extent& extent) {
    expect(place.begin >= last_end, "extents do not overlap");
    expect(extent.state != ExtentState::absent && extent.state != ExtentState::spare, "listed extents are mapped");
    expect(extent.holds == 0 || extent.state != ExtentState::unmapping, "a held extent is not unmapped");
    expect(backed_.count(place) == (is_oversize(place) ? 0 : place.size()), "all but oversize extents count as backed");
    last_end = place.end;
    (extent.is_asleep() ? asleep : bytes) += extent.size;
    return true;
  });
  expect(asleep == asleep_bytes_, "the sleeping extents add up");
  expect(mapped_.count(kAllAddresses) == bytes + asleep, "exactly the extents count as mapped");
  return bytes;
}

}  // namespace warmalloc::internal
