#include "device/simulator/pools.h"

#include <algorithm>
#include <iterator>

namespace warmalloc::internal::simulator {
namespace {

constexpr const char* kNoSuchBlock = "no block of a pool starts there";

}  // namespace

StreamOrderedPool::StreamOrderedPool(Machine& machine, Range range, std::size_t granularity, std::size_t max_bytes)
    : machine_(machine), range_(range), granularity_(granularity), max_bytes_(max_bytes) {
  holes_.emplace(range.begin, Hole{range.bytes, {}});
}

DeviceStatus StreamOrderedPool::allocate(std::size_t bytes, const Queue& queue, Address& address) {
  if (bytes == 0) return machine_.violations.refuse("the size is zero");
  if (bytes > range_.bytes) return kOutOfMemory;
  bytes = round_up(bytes, kAlignment);
  settle_finished_frees();
  const std::optional<Address> begin = first_fit(bytes, queue);
  if (!begin) return kOutOfAddresses;

  const std::size_t needed = (busy_granules_ + untouched_granules({*begin, bytes})) * granularity_;
  if (needed > reserved_) {
    if ((max_bytes_ != 0 && needed > max_bytes_) || needed - reserved_ > machine_.device.available()) {
      return kOutOfMemory;
    }
    machine_.device.take(needed - reserved_);
    reserved_ = needed;
  }
  carve({*begin, bytes});
  blocks_.emplace(*begin, bytes);
  address = *begin;
  return {};
}

DeviceStatus StreamOrderedPool::free(Address address, const std::shared_ptr<Queue>& queue) {
  const auto block = blocks_.extract(address);
  if (!block) return machine_.violations.refuse(kNoSuchBlock, address);
  if (machine_.timeline.is_busy({address, block.mapped()}, queue.get())) {
    machine_.violations.add("unfinished work on another stream touches the memory", address);
  }
  const auto hole = holes_.emplace(address, Hole{block.mapped(), machine_.timeline.mark(queue)}).first;
  if (hole->second.freed.queue) {
    has_unsettled_holes_ = true;
  } else {
    settle(hole);
  }
  return {};
}

void StreamOrderedPool::trim(std::size_t keep_bytes) {
  settle_finished_frees();
  const std::size_t kept =
      std::max(busy_granules_ * granularity_, round_up(std::min(keep_bytes, reserved_), granularity_));
  machine_.device.give_back(reserved_ - kept);
  reserved_ = kept;
}

std::optional<Address> StreamOrderedPool::first_fit(std::size_t bytes, const Queue& queue) const {
  Range run;
  for (const auto& [begin, hole] : holes_) {
    if (hole.freed.queue && hole.freed.queue.get() != &queue) continue;
    if (run.end() != begin) run = {begin, 0};
    run.bytes += hole.bytes;
    if (run.bytes >= bytes) return run.begin;
  }
  return std::nullopt;
}

std::size_t StreamOrderedPool::untouched_granules(Range range) const {
  std::size_t count = 0;
  const std::size_t last = (range.end() - 1 - range_.begin) / granularity_;
  for (std::size_t granule = (range.begin - range_.begin) / granularity_; granule <= last; ++granule) {
    if (granule >= busy_bytes_.size() || busy_bytes_[granule] == 0) ++count;
  }
  return count;
}

// Takes the range out of the run of holes that it starts.
void StreamOrderedPool::carve(Range range) {
  for (Address next = range.begin; next != range.end();) {
    auto hole = holes_.extract(next);
    const std::size_t taken = std::min(hole.mapped().bytes, range.end() - next);
    if (!hole.mapped().freed.queue) count_busy({next, taken}, true);
    next += taken;
    if (taken == hole.mapped().bytes) continue;
    hole.key() = next;
    hole.mapped().bytes -= taken;
    holes_.insert(std::move(hole));
  }
}

void StreamOrderedPool::settle_finished_frees() {
  if (!has_unsettled_holes_) return;
  has_unsettled_holes_ = false;
  for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
    if (!hole->second.freed.queue) continue;
    if (has_passed(hole->second.freed)) {
      hole = settle(hole);
    } else {
      has_unsettled_holes_ = true;
    }
  }
}

// Returns the hole that results from merging with settled neighbours.
StreamOrderedPool::Holes::iterator StreamOrderedPool::settle(Holes::iterator hole) {
  count_busy({hole->first, hole->second.bytes}, false);
  hole->second.freed = {};
  const auto merge = [this](Holes::iterator low, Holes::iterator high) {
    if (low->second.freed.queue || high->second.freed.queue || low->first + low->second.bytes != high->first) {
      return false;
    }
    low->second.bytes += high->second.bytes;
    holes_.erase(high);
    return true;
  };
  if (const auto next = std::next(hole); next != holes_.end()) merge(hole, next);
  if (hole == holes_.begin()) return hole;
  const auto previous = std::prev(hole);
  return merge(previous, hole) ? previous : hole;
}

void StreamOrderedPool::count_busy(Range range, bool busy) {
  const std::size_t end = range.end() - range_.begin;
  busy_bytes_.resize(std::max(busy_bytes_.size(), (end - 1) / granularity_ + 1));
  for (std::size_t offset = range.begin - range_.begin; offset != end;) {
    const std::size_t part = std::min(end - offset, granularity_ - offset % granularity_);
    std::size_t& bytes = busy_bytes_[offset / granularity_];
    if (bytes == 0) ++busy_granules_;
    bytes = busy ? bytes + part : bytes - part;
    if (bytes == 0) --busy_granules_;
    offset += part;
  }
}

DeviceStatus Pools::refuse_dead(Device::Pool pool) {
  return machine_.violations.refuse("no such pool", static_cast<Address>(pool));
}

DeviceStatus Pools::create(std::size_t max_bytes, Device::Pool& pool) {
  // Four times the capacity leaves room for holes; a small address space is left half free.
  const std::size_t bytes = round_up(std::min(capacity_, machine_.addresses.size() / 8) * 4 + 1, granularity_);
  const std::optional<Address> begin = machine_.addresses.take(bytes, 2 * kAlignment);
  if (!begin) return kOutOfAddresses;
  pool = Device::Pool{++last_pool_};
  pools_.try_emplace(pool, machine_, Range{*begin, bytes}, granularity_, max_bytes);
  return {};
}

DeviceStatus Pools::destroy(Device::Pool pool) {
  const auto entry = pools_.find(pool);
  if (entry == pools_.end()) return refuse_dead(pool);
  if (entry->second.blocks() != 0) return machine_.violations.refuse("the pool has live blocks");
  machine_.device.give_back(entry->second.reserved());
  machine_.addresses.give_back(entry->second.range().begin);
  pools_.erase(entry);
  return {};
}

DeviceStatus Pools::allocate(Device::Pool pool, std::size_t bytes, Stream stream, Address& address) {
  const auto entry = pools_.find(pool);
  if (entry == pools_.end()) return refuse_dead(pool);
  const std::shared_ptr<Queue> queue = machine_.timeline.find(stream);
  if (!queue) return kDeadStream;
  return queue->capturing ? kCapturing : entry->second.allocate(bytes, *queue, address);
}

DeviceStatus Pools::free(Address address, Stream stream, std::uint64_t stream_id) {
  const std::shared_ptr<Queue> queue = machine_.timeline.find(stream, stream_id);
  if (!queue) return kDeadStream;
  if (queue->capturing) return kCapturing;
  for (auto& [handle, pool] : pools_) {
    if (pool.range().contains({address, 1})) return pool.free(address, queue);
  }
  return machine_.violations.refuse(kNoSuchBlock, address);
}

DeviceStatus Pools::trim(Device::Pool pool, std::size_t keep_bytes) {
  const auto entry = pools_.find(pool);
  if (entry == pools_.end()) return refuse_dead(pool);
  entry->second.trim(keep_bytes);
  return {};
}

DeviceStatus Pools::reserved(Device::Pool pool, std::size_t& bytes) {
  const auto entry = pools_.find(pool);
  if (entry == pools_.end()) return refuse_dead(pool);
  bytes = entry->second.reserved();
  return {};
}

bool Pools::backs(Range range) const {
  return std::any_of(pools_.begin(), pools_.end(), [&](const auto& entry) { return entry.second.backs(range); });
}

std::size_t Pools::blocks() const {
  std::size_t count = 0;
  for (const auto& [handle, pool] : pools_) count += pool.blocks();
  return count;
}

}  // namespace warmalloc::internal::simulator
