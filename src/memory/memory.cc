#include "memory/memory.h"

#include "support/invariant.h"

namespace warmalloc::internal {

Memory::~Memory() {
  const auto release = [&](const Extent& extent) { driver.tear_down([&] { return driver.release(extent); }); };
  while (const auto spare = reserve.take_to_release(SIZE_MAX)) release(*spare);
  for (const Range range : addresses_to_free) {
    bool is_empty = true;
    for (const auto& entry : pages.extents_in(range)) {
      if (entry.second.is_asleep()) continue;
      const bool unmapped = driver.tear_down([&] { return driver.unmap(entry.first.begin, entry.second); });
      if (unmapped) release(entry.second);
      is_empty = is_empty && unmapped;
    }
    if (is_empty) driver.tear_down([&] { return driver.free_addresses(range); });
  }
}

void Memory::tear_down_chunk(Address address, ChunkSource* source) noexcept {
  if (source != nullptr) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (driver.tear_down([&] { return driver.synchronize(); })) source->free(reinterpret_cast<void*>(address));
    return;
  }
  driver.tear_down(
      [&] { return driver.release({.handle = Device::ExtentHandle{address}, .kind = Extent::Kind::chunk}); });
}

void Memory::grant_to_peer(int peer) {
  for (const auto& [place, extent] : pages.extents_in(kAllAddresses)) {
    if (extent.state == ExtentState::lost || extent.is_asleep()) continue;
    driver.require(driver.grant_to_peer(place, peer), "open its memory to the peer");
  }
}

void Memory::check() const {
  reserve.check();
  expect(pages.check() + reserve.spare_bytes() <= quota.held(), "every extent is on the quota's books");
}

}  // namespace warmalloc::internal
