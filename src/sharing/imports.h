// The blocks of other allocators that are open here.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "sharing/connection.h"
#include "sharing/mirror.h"

namespace warmalloc::internal {

// It has a mutex of its own, and is called without the allocator's lock. The memory is on its exporter's books.
class Imports {
 public:
  Imports(Driver& driver, const Log& log) : driver_(driver), log_(log) {}
  ~Imports();
  Imports(const Imports&) = delete;
  Imports& operator=(const Imports&) = delete;

  // `is_own` says that this allocator is the exporter, so that the block is mapped already.
  SharedBlock open(const Claim& claim, bool is_own);
  // False if no block is open at that address.
  bool close(Address address) noexcept;
  // Completes the closes that a capture, or a failed call, has put off.
  void catch_up() noexcept;
  bool is_behind() const { return is_behind_; }
  void regrant();

 private:
  struct Lease {
    // It lasts as long as its leases, as do the mirrors.
    std::shared_ptr<Connection> connection;
    std::uint64_t number = 0;
    std::shared_ptr<Mirror> mirror{};
    std::vector<Address> extents{};
    bool may_be_in_use = false;  // By work on the device.
  };
  using Leases = std::list<Lease>;

  void finish(std::unique_lock<std::mutex>& lock) noexcept;
  DeviceStatus end(Lease& lease) noexcept;

  Driver& driver_;
  const Log& log_;
  std::mutex mutex_;
  std::map<SocketName, std::weak_ptr<Connection>> connections_;
  std::map<std::pair<SocketName, Address>, std::weak_ptr<Mirror>> mirrors_;
  Leases open_;
  Leases closing_;
  std::multimap<Address, Leases::iterator> by_address_;
  std::uint64_t last_lease_ = 0;
  std::atomic<bool> is_behind_ = false;
};

}  // namespace warmalloc::internal
