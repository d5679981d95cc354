// Simulated stream-ordered pools.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "device/simulator/memory.h"

namespace warmalloc::internal::simulator {

// First fit in a range of its own. A freed block is reusable at once on the stream that freed it, and on others once
// that stream has passed the free. Like a driver it remaps idle granules before it grows, so it needs only as many
// as live blocks and unfinished frees touch.
class StreamOrderedPool {
 public:
  StreamOrderedPool(Machine& machine, Range range, std::size_t granularity, std::size_t max_bytes);

  DeviceStatus allocate(std::size_t bytes, const Queue& queue, Address& address);
  DeviceStatus free(Address address, const std::shared_ptr<Queue>& queue);
  void trim(std::size_t keep_bytes);

  Range range() const { return range_; }
  bool backs(Range range) const { return one_contains(blocks_, range); }
  std::size_t blocks() const { return blocks_.size(); }
  std::size_t reserved() const { return reserved_; }

 private:
  struct Hole {
    std::size_t bytes;
    Mark freed;  // Has no queue once the hole is settled, that is, open to every stream.
  };
  using Holes = std::map<Address, Hole>;

  std::optional<Address> first_fit(std::size_t bytes, const Queue& queue) const;
  std::size_t untouched_granules(Range range) const;
  void carve(Range range);
  void settle_finished_frees();
  Holes::iterator settle(Holes::iterator hole);
  void count_busy(Range range, bool busy);

  Machine& machine_;
  Range range_;
  std::size_t granularity_;
  std::size_t max_bytes_;
  std::size_t reserved_ = 0;
  Ranges blocks_;
  Holes holes_;
  bool has_unsettled_holes_ = false;
  std::vector<std::size_t> busy_bytes_;  // For each granule: the bytes in blocks and in unsettled holes.
  std::size_t busy_granules_ = 0;
};

class Pools {
 public:
  Pools(Machine& machine, std::size_t granularity, std::size_t capacity)
      : machine_(machine), granularity_(granularity), capacity_(capacity) {}

  DeviceStatus create(std::size_t max_bytes, Device::Pool& pool);
  DeviceStatus destroy(Device::Pool pool);
  DeviceStatus allocate(Device::Pool pool, std::size_t bytes, Stream stream, Address& address);
  DeviceStatus free(Address address, Stream stream, std::uint64_t stream_id);
  DeviceStatus trim(Device::Pool pool, std::size_t keep_bytes);
  DeviceStatus reserved(Device::Pool pool, std::size_t& bytes);

  bool backs(Range range) const;
  std::size_t count() const { return pools_.size(); }
  std::size_t blocks() const;

 private:
  DeviceStatus refuse_dead(Device::Pool pool);

  Machine& machine_;
  std::size_t granularity_;
  std::size_t capacity_;
  std::uintptr_t last_pool_ = 0;
  std::map<Device::Pool, StreamOrderedPool> pools_;
};

}  // namespace warmalloc::internal::simulator
