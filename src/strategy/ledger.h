// The books of everything taken from the driver.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "strategy/chore.h"
#include "strategy/meter.h"
#include "support/log.h"
#include "support/units.h"
#include "warmalloc/device.h"
#include "warmalloc/errors.h"
#include "warmalloc/options.h"
#include "warmalloc/stats.h"

namespace warmalloc::internal {

// Why memory was refused. Empty means that it was granted.
using Refusal = std::optional<OutOfMemory::Cause>;

struct Page {
  Device::Page handle{};
  bool on_host = false;
};

// Every byte passes through here, so the limit, the headroom and the reserve hold for each strategy without code in it.
//
// Memory that is held but belongs to no arena is *ballast*: spare pages, or plain pieces under strategies that have no
// use for pages. It makes up the difference to the reserve.
class Ledger {
 public:
  Ledger(Device& device, const Options& options, const Log& log);
  ~Ledger();
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  Device& device() const { return device_; }
  const DeviceInfo& info() const { return info_; }

  // Once the driver has shut down, or the process has forked, no call may be made.
  bool device_gone() const { return device_gone_; }
  void abandon_device() { device_gone_ = true; }
  // Watches a call's result for the driver's shutdown.
  DeviceStatus observe(DeviceStatus status) noexcept;
  // The same, for a call that takes, maps or returns memory or addresses.
  DeviceStatus count(DeviceStatus status) noexcept;
  void count_calls(std::size_t calls) noexcept { driver_calls_ += calls; }
  // Throws Error(device_failure) unless the call succeeded.
  void require(DeviceStatus status, const char* action) const;

  // For destructors, which have nobody to throw to: tries the call twice, then logs the failure.
  template <class Call>
  bool tear_down(const Call& call) noexcept {
    DeviceStatus status;
    for (int attempt = 0; attempt < 2 && !device_gone_; ++attempt) {
      status = observe(call());
      if (status.ok()) return true;
    }
    if (!device_gone_) log_.write(LogLevel::error, "device %d failed at teardown: %s", info_.ordinal, status.message);
    return false;
  }

  void set_limit(std::size_t bytes) { extra_limit_ = bytes; }
  std::size_t limit() const;  // 0 if there is none.
  std::size_t room_under_limit() const;
  // No request above this can ever be met.
  std::size_t ceiling() const;
  // Whether the limit and the headroom allow `bytes` more of device memory.
  Refusal admit(std::size_t bytes);
  MemoryInfo memory_info();

  Refusal allocate_chunk(std::size_t bytes, Address& address);
  // If the driver refuses, it is asked again at teardown.
  void free_addresses(Address address, std::size_t bytes) noexcept;
  // For memory that is taken or returned by calls made elsewhere.
  void charge(std::size_t bytes) noexcept { reserved_.add(bytes); }
  void refund(std::size_t bytes) noexcept;

  std::size_t spare_pages() const { return spare_pages_.size(); }
  struct Creatable {
    std::size_t on_device = 0;
    std::size_t in_all = 0;
  };
  // How many of `wanted` new pages can probably be had.
  Creatable creatable_pages(std::size_t wanted);
  // Creates pages until `count` are spare.
  Refusal stock_pages(std::size_t count);
  Page take_page() noexcept;
  void return_page(Page page) noexcept;

  // The least to keep reserved, and whether to hold its unused part as pages.
  void set_floor(std::size_t bytes, bool as_pages);
  std::size_t floor() const { return floor_; }
  std::size_t ballast() const { return spare_pages_.size() * info_.page_size + piece_bytes_; }
  // Adds ballast up to the floor.
  Refusal top_up();
  // Gives up ballast, as far as there is any, until no more than `target` is held.
  void shed(std::size_t target, Chores& chores);
  // Gives up the ballast that the floor does not need.
  void shed_surplus(Chores& chores) {
    shed(floor_ + on_host_.current() - spare_host_bytes() + (floor_as_pages_ ? info_.page_size - 1 : 0), chores);
  }
  // Gives up the ballast that `bytes` of other memory will replace.
  void make_way(std::size_t bytes, Chores& chores) { shed(excess(floor_, bytes), chores); }

  Meter& reserved() { return reserved_; }
  Meter& on_host() { return on_host_; }
  std::size_t held() const { return reserved_.current() + on_host_.current(); }
  // Grows whenever an arena gives memory up, which is how recovery tells that it got somewhere.
  std::uint64_t releases() const { return releases_; }
  std::uint64_t driver_calls() const { return driver_calls_; }

 private:
  struct Piece {
    Address address = 0;
    std::size_t size = 0;
  };
  struct Room {
    std::size_t bytes = 0;
    OutOfMemory::Cause bound_by = OutOfMemory::Cause::device;
  };
  class DropBallast;

  std::size_t share() const;
  std::size_t spare_host_bytes() const;
  Room device_room();
  std::size_t host_room(std::size_t device_bytes) const;
  bool create_page(Device::PageLocation location);
  Refusal add_piece(std::size_t bytes);

  Device& device_;
  const Options& options_;
  const Log& log_;
  const DeviceInfo info_;

  Meter reserved_;
  Meter on_host_;
  std::size_t extra_limit_ = 0;
  std::size_t floor_ = 0;
  std::size_t claimed_ = 0;  // How much of the floor has been held at some time.
  bool floor_as_pages_ = false;
  bool device_gone_ = false;
  bool warned_of_host_ = false;
  std::uint64_t releases_ = 0;
  std::uint64_t driver_calls_ = 0;

  std::vector<Piece> stray_addresses_;
  // Both have capacity for all that exist, so that taking one back cannot throw.
  std::vector<Page> spare_pages_;
  std::vector<Piece> pieces_;
  std::size_t page_count_ = 0;
  std::size_t piece_count_ = 0;
  std::size_t piece_bytes_ = 0;
};

}  // namespace warmalloc::internal
