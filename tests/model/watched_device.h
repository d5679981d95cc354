// A simulated device that reports each change to its memory as it happens.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

#include "warmalloc/simulated_device.h"

namespace warmalloc::model {

// For one thread. With it the model checks just what an operation touched, and sees states inside an operation too.
class WatchedDevice final : public SimulatedDevice {
 public:
  class Observer {
   public:
    virtual void on_call(Call call) = 0;
    virtual void on_release(Address address, std::size_t bytes) = 0;
    virtual void on_growth() = 0;

   protected:
    ~Observer() = default;
  };

  WatchedDevice(const Config& config, Observer& observer) : SimulatedDevice(config), observer_(observer) {
    set_hook([&observer](Call call) { observer.on_call(call); });
  }

  DeviceStatus allocate(std::size_t bytes, Address& address) noexcept override {
    const DeviceStatus status = SimulatedDevice::allocate(bytes, address);
    if (!status.ok()) return status;
    chunk_sizes_[address] = bytes;
    observer_.on_growth();
    return status;
  }

  DeviceStatus create_page(PageLocation location, Page& page) noexcept override {
    const DeviceStatus status = SimulatedDevice::create_page(location, page);
    if (status.ok() && location == PageLocation::device) observer_.on_growth();
    return status;
  }

  DeviceStatus create_extent(PageLocation location, std::size_t bytes, Page& extent) noexcept override {
    const DeviceStatus status = SimulatedDevice::create_extent(location, bytes, extent);
    if (status.ok() && location == PageLocation::device) observer_.on_growth();
    return status;
  }

  DeviceStatus pool_allocate(Pool pool, std::size_t bytes, Stream stream, Address& address) noexcept override {
    const std::size_t before = usage().bytes;
    const DeviceStatus status = SimulatedDevice::pool_allocate(pool, bytes, stream, address);
    if (usage().bytes > before) observer_.on_growth();
    return status;
  }

  // The observer is told after the hook, in which "another thread" may have run.
  DeviceStatus free(Address address) noexcept override {
    const DeviceStatus status = SimulatedDevice::free(address);
    if (const auto chunk = chunk_sizes_.find(address); status.ok() && chunk != chunk_sizes_.end()) {
      observer_.on_release(address, chunk->second);
      chunk_sizes_.erase(chunk);
    }
    return status;
  }

  DeviceStatus unmap_pages(Address address, std::size_t bytes) noexcept override {
    const DeviceStatus status = SimulatedDevice::unmap_pages(address, bytes);
    if (status.ok()) observer_.on_release(address, bytes);
    return status;
  }

  DeviceStatus pool_free(Address address, Stream stream, std::uint64_t stream_id) noexcept override {
    observer_.on_release(address, 1);
    return SimulatedDevice::pool_free(address, stream, stream_id);
  }

 private:
  Observer& observer_;
  std::map<Address, std::size_t> chunk_sizes_;
};

}  // namespace warmalloc::model
