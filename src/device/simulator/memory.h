// Simulated chunks, address reservations and pages.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "device/simulator/resources.h"
#include "device/simulator/timeline.h"

namespace warmalloc::internal::simulator {

// The device that the parts draw on.
struct Machine {
  Violations& violations;
  Timeline& timeline;
  Capacity device;
  Capacity host;
  AddressSpace addresses;
};

class Chunks {
 public:
  explicit Chunks(Machine& machine) : machine_(machine) {}

  DeviceStatus allocate(std::size_t bytes, Address& address);
  DeviceStatus free(Address address);

  bool backs(Range range) const { return one_contains(chunks_, range); }
  std::size_t count() const { return chunks_.size(); }

 private:
  Machine& machine_;
  Ranges chunks_;
};

// Grants go to "readers": the device itself is the first, and each peer is the next in the order of enabling.
class Pages {
 public:
  Pages(Machine& machine, std::size_t page_size) : machine_(machine), page_size_(page_size) {}

  DeviceStatus reserve_addresses(std::size_t bytes, Address& address);
  DeviceStatus free_addresses(Range range);
  DeviceStatus create(Device::PageLocation location, Device::Page& page);
  DeviceStatus destroy(Device::Page page);
  DeviceStatus map(Address address, Device::Page page);
  DeviceStatus grant(Range range, std::size_t readers);
  DeviceStatus unmap(Range range);

  // Whether every page under the range is open to the first `readers` readers.
  bool backs(Range range, std::size_t readers) const;
  std::optional<Device::Page> at(Address address) const;
  std::size_t count() const { return pages_.size(); }
  std::size_t mapped() const { return mappings_.size(); }

 private:
  struct Physical {
    Device::PageLocation location;
    bool mapped = false;
    bool destroyed = false;  // Its memory returns once it is unmapped too.
  };
  struct Mapping {
    Device::Page page;
    std::size_t readers = 0;
  };

  bool is_mapped_run(Range range) const;
  Capacity& capacity(Device::PageLocation location);
  void release_if_unused(Device::Page page, const Physical& physical);

  Machine& machine_;
  std::size_t page_size_;
  std::uint64_t last_page_ = 0;
  Ranges reservations_;
  absl::flat_hash_map<Device::Page, Physical> pages_;
  absl::flat_hash_map<Address, Mapping> mappings_;
};

}  // namespace warmalloc::internal::simulator
