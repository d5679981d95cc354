#include "memory/page_table.h"

#include "support/invariant.h"

namespace warmalloc::internal {

PageTable::Slice PageTable::extents_in(Range range) const {
  auto past_last = first_past(std::max(range.begin, range.end));
  if (past_last != extents_.end() && past_last->first.begin < range.end) ++past_last;
  return {first_past(range.begin), past_last};
}

std::size_t PageTable::count(Range range, absl::FunctionRef<bool(const Extent&)> matters) const {
  std::size_t bytes = 0;
  for (const auto& [place, extent] : extents_in(range))
    bytes += matters(extent) ? intersection(place, range).size() : 0;
  return bytes;
}

absl::InlinedVector<Range, 2> PageTable::oversize_split_by(Range range) const {
  absl::InlinedVector<Range, 2> split;
  if (std::size_t hint = 0; in_cells_.contains(range, hint)) return split;
  for (const Address edge : {range.begin, range.end - 1}) {
    for (const auto& [place, extent] : extents_in({edge, edge + 1})) {
      const bool is_listed = !split.empty() && split.back().begin == place.begin;
      if (is_oversize(place) && !pages_around(range).contains(place) && !is_listed) split.push_back(place);
    }
  }
  return split;
}

void PageTable::insert(Address address, const Extent& extent) {
  const Range place{address, address + extent.size};
  extents_.emplace(place, extent);
  mapped_.add(place);
  if (!is_oversize(place)) in_cells_.add(place);
  if (extent.is_asleep()) asleep_bytes_ += extent.size;
}

void PageTable::erase(Range place) {
  if (extents_.extract(place).mapped().is_asleep()) asleep_bytes_ -= place.size();
  mapped_.remove(place);
  if (!is_oversize(place)) in_cells_.remove(place);
}

bool PageTable::has_extent_within(Range range) const {
  return range.size() >= page_size_ &&
         std::ranges::any_of(extents_in(range), [&](const auto& entry) { return range.contains(entry.first); });
}

void PageTable::set_held(Range range, bool is_held) {
  for (const auto& [place, extent] : extents_in(range)) at(place).holds = is_held ? extent.holds + 1 : extent.holds - 1;
}

void PageTable::apply(Range range, ExtentEvent event) {
  for (const auto& [place, extent] : extents_in(range)) at(place).apply(event);
}

std::vector<Range> PageTable::places_in(Range range) const {
  std::vector<Range> places;
  for (const auto& [place, extent] : extents_in(range)) places.push_back(place);
  return places;
}

void PageTable::fill_with_sleep(Range range) {
  RangeSet taken;
  for (const auto& [place, extent] : extents_in(range)) taken.append(place);
  taken.for_each_gap(range, [&](Range gap) {
    Extent extent{.size = gap.size()};
    extent.apply(ExtentEvent::slept);
    insert(gap.begin, extent);
  });
}

void PageTable::cut_sleep_at(Address address) {
  const auto entry = first_past(address);
  if (entry == extents_.end() || entry->second.state != ExtentState::asleep || entry->first.begin >= address) return;
  const Range place = entry->first;
  erase(place);
  fill_with_sleep({place.begin, address});
  fill_with_sleep({address, place.end});
}

std::size_t PageTable::check() const {
  std::size_t asleep = 0;
  std::size_t bytes = 0;
  Address last_end = 0;
  for (const auto& [place, extent] : extents_) {
    expect(place.begin >= last_end, "extents do not overlap");
    expect(extent.state != ExtentState::absent && extent.state != ExtentState::spare, "listed extents are mapped");
    expect(extent.holds == 0 || extent.state != ExtentState::unmapping, "a held extent is not unmapped");
    expect(in_cells_.count(place) == (is_oversize(place) ? 0 : place.size()),
           "all but oversize extents count as in cells");
    last_end = place.end;
    (extent.is_asleep() ? asleep : bytes) += extent.size;
  }
  expect(asleep == asleep_bytes_, "the sleeping extents add up");
  expect(mapped_.count(kAllAddresses) == bytes + asleep, "exactly the extents count as mapped");
  return bytes;
}

}  // namespace warmalloc::internal
