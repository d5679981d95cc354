#include "memory/reserve.h"

#include <algorithm>
#include <iterator>

#include "support/invariant.h"

namespace warmalloc::internal {

void Reserve::set_floor(std::size_t bytes) {
  floor_ = bytes;
  secured_ = std::min(secured_, bytes);
}

std::size_t Reserve::largest() const { return on_device_.bytes == 0 ? 0 : on_device_.spares.rbegin()->first; }

void Reserve::put(const Extent& extent) {
  Shelf& for_mapping = extent.is_on_host() ? on_host_ : on_device_;
  Shelf& shelf = extent.kind == Extent::Kind::chunk ? chunks_ : for_mapping;
  shelf.spares.emplace(extent.size, extent);
  shelf.bytes += extent.size;
}

Extent Reserve::Shelf::take(BySize::iterator spare) {
  bytes -= spare->first;
  return spares.extract(spare).mapped();
}

std::optional<Extent> Reserve::take_to_map(std::size_t size) {
  const auto larger = on_device_.spares.upper_bound(size);
  return larger != on_device_.spares.begin() ? std::optional(on_device_.take(std::prev(larger))) : std::nullopt;
}

std::optional<Extent> Reserve::take_to_release(std::size_t size) {
  for (Shelf* shelf : {&on_host_, &chunks_, &on_device_}) {
    if (shelf->spares.empty()) continue;
    const auto larger = shelf->spares.upper_bound(size);
    return shelf->take(larger != shelf->spares.begin() ? std::prev(larger) : larger);
  }
  return std::nullopt;
}

void Reserve::check() const {
  for (const Shelf* shelf : {&on_host_, &chunks_, &on_device_}) {
    std::size_t bytes = 0;
    for (const auto& [size, extent] : shelf->spares) {
      expect(extent.state == ExtentState::spare && extent.size == size, "the reserve holds only spare extents");
      bytes += size;
    }
    expect(bytes == shelf->bytes, "the reserve's extents add up to its spare bytes");
  }
}

}  // namespace warmalloc::internal
