// A simulated device that holds a few marks in place of data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "warmalloc/simulated_device.h"

namespace warmalloc {

// A mark is the content of one byte. It travels with copies, and is lost when its memory is unmapped.
class MarkedDevice : public SimulatedDevice {
 public:
  using SimulatedDevice::SimulatedDevice;

  void write(Address address, std::uint64_t mark) {
    const std::lock_guard lock(mutex_);
    on_device_[address] = mark;
  }

  std::optional<std::uint64_t> read(Address address) const {
    const std::lock_guard lock(mutex_);
    const auto found = on_device_.find(address);
    return found != on_device_.end() ? std::optional(found->second) : std::nullopt;
  }

  DeviceStatus unmap_pages(Address address, std::size_t bytes) noexcept override {
    return then(SimulatedDevice::unmap_pages(address, bytes), [&] { wipe(on_device_, address, bytes); });
  }

  DeviceStatus copy_to_host(void* host, Address address, std::size_t bytes) noexcept override {
    return then(SimulatedDevice::copy_to_host(host, address, bytes),
                [&] { copy(on_host_, reinterpret_cast<Address>(host), on_device_, address, bytes); });
  }

  DeviceStatus copy_from_host(Address address, const void* host, std::size_t bytes) noexcept override {
    return then(SimulatedDevice::copy_from_host(address, host, bytes),
                [&] { copy(on_device_, address, on_host_, reinterpret_cast<Address>(host), bytes); });
  }

 private:
  using Marks = std::map<Address, std::uint64_t>;

  template <class Effect>
  DeviceStatus then(DeviceStatus status, const Effect& effect) {
    const std::lock_guard lock(mutex_);
    if (status.ok()) effect();
    return status;
  }

  static void wipe(Marks& marks, Address address, std::size_t bytes) {
    marks.erase(marks.lower_bound(address), marks.lower_bound(address + bytes));
  }

  static void copy(Marks& target, Address to, const Marks& source, Address from, std::size_t bytes) {
    wipe(target, to, bytes);
    for (auto mark = source.lower_bound(from); mark != source.end() && mark->first < from + bytes; ++mark) {
      target[to + (mark->first - from)] = mark->second;
    }
  }

  mutable std::mutex mutex_;
  Marks on_device_;
  Marks on_host_;
};

}  // namespace warmalloc
