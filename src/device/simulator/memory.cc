#include "device/simulator/memory.h"

#include <algorithm>

namespace warmalloc::internal::simulator {
namespace {

constexpr const char* kStillInUse = "unfinished work touches the memory";
constexpr const char* kNotMappedRun = "the range is not a run of mapped pages in one reservation";

}  // namespace

DeviceStatus Chunks::allocate(std::size_t bytes, Address& address) {
  if (bytes == 0) return machine_.violations.refuse("the size is zero");
  if (bytes > machine_.device.available()) return kOutOfMemory;
  const std::optional<Address> begin = machine_.addresses.take(bytes, kAlignment);
  if (!begin) return kOutOfAddresses;
  machine_.device.take(bytes);
  chunks_.emplace_hint(chunks_.end(), *begin, bytes);
  address = *begin;
  return {};
}

DeviceStatus Chunks::free(Address address) {
  const auto chunk = chunks_.extract(address);
  if (!chunk) return machine_.violations.refuse("no chunk starts there", address);
  if (machine_.timeline.is_busy({address, chunk.mapped()})) machine_.violations.add(kStillInUse, address);
  machine_.device.give_back(chunk.mapped());
  machine_.addresses.give_back(address);
  return {};
}

DeviceStatus Pages::reserve_addresses(std::size_t bytes, Address& address) {
  if (bytes == 0 || bytes % page_size_ != 0) return machine_.violations.refuse("the size is not whole pages", bytes);
  const std::optional<Address> begin = machine_.addresses.take(bytes, page_size_);
  if (!begin) return kOutOfAddresses;
  reservations_.emplace(*begin, bytes);
  address = *begin;
  return {};
}

DeviceStatus Pages::free_addresses(Range range) {
  const auto reservation = reservations_.find(range.begin);
  if (reservation == reservations_.end() || reservation->second != range.bytes) {
    return machine_.violations.refuse("the range is not a reservation", range.begin);
  }
  const auto is_inside = [&](const auto& mapping) { return range.contains({mapping.first, page_size_}); };
  if (std::any_of(mappings_.begin(), mappings_.end(), is_inside)) {
    return machine_.violations.refuse("pages are still mapped in the range", range.begin);
  }
  reservations_.erase(reservation);
  machine_.addresses.give_back(range.begin);
  return {};
}

Capacity& Pages::capacity(Device::PageLocation location) {
  return location == Device::PageLocation::host ? machine_.host : machine_.device;
}

DeviceStatus Pages::create(Device::PageLocation location, Device::Page& page) {
  if (page_size_ > capacity(location).available()) return kOutOfMemory;
  capacity(location).take(page_size_);
  page = Device::Page{++last_page_};
  pages_.emplace(page, Physical{location});
  return {};
}

DeviceStatus Pages::destroy(Device::Page page) {
  const auto entry = pages_.find(page);
  if (entry == pages_.end() || entry->second.destroyed) {
    return machine_.violations.refuse("no such page", static_cast<Address>(page));
  }
  entry->second.destroyed = true;
  release_if_unused(page, entry->second);
  return {};
}

void Pages::release_if_unused(Device::Page page, const Physical& physical) {
  if (physical.mapped || !physical.destroyed) return;
  capacity(physical.location).give_back(page_size_);
  pages_.erase(page);
}

DeviceStatus Pages::map(Address address, Device::Page page) {
  Violations& violations = machine_.violations;
  const auto entry = pages_.find(page);
  if (entry == pages_.end() || entry->second.destroyed) {
    return violations.refuse("no such page", static_cast<Address>(page));
  }
  if (entry->second.mapped) return violations.refuse("the page is mapped already", static_cast<Address>(page));
  if (address % page_size_ != 0 || !one_contains(reservations_, {address, page_size_})) {
    return violations.refuse("the address is not a reserved page", address);
  }
  if (!mappings_.try_emplace(address, Mapping{page}).second) {
    return violations.refuse("the address has a page already", address);
  }
  entry->second.mapped = true;
  return {};
}

bool Pages::is_mapped_run(Range range) const {
  return range.bytes != 0 && (range.begin | range.bytes) % page_size_ == 0 && backs(range, 0);
}

DeviceStatus Pages::grant(Range range, std::size_t readers) {
  if (!is_mapped_run(range)) return machine_.violations.refuse(kNotMappedRun, range.begin);
  for (Address address = range.begin; address != range.end(); address += page_size_) {
    mappings_.find(address)->second.readers = readers;
  }
  return {};
}

DeviceStatus Pages::unmap(Range range) {
  if (!is_mapped_run(range)) return machine_.violations.refuse(kNotMappedRun, range.begin);
  if (machine_.timeline.is_busy(range)) machine_.violations.add(kStillInUse, range.begin);
  for (Address address = range.begin; address != range.end(); address += page_size_) {
    const Device::Page page = mappings_.extract(address).mapped().page;
    Physical& physical = pages_.find(page)->second;
    physical.mapped = false;
    release_if_unused(page, physical);
  }
  return {};
}

bool Pages::backs(Range range, std::size_t readers) const {
  if (!one_contains(reservations_, range)) return false;
  for (Address address = range.begin & ~(page_size_ - 1); address < range.end(); address += page_size_) {
    const auto mapping = mappings_.find(address);
    if (mapping == mappings_.end() || mapping->second.readers < readers) return false;
  }
  return true;
}

std::optional<Device::Page> Pages::at(Address address) const {
  const auto mapping = mappings_.find(address & ~(page_size_ - 1));
  if (mapping == mappings_.end()) return std::nullopt;
  return mapping->second.page;
}

}  // namespace warmalloc::internal::simulator
