// Plain device memory, peers and pinned host memory.
#include <algorithm>

#include "machine.h"
#include "ranges.h"

namespace nullgpu {

bool Machine::charge(int device, std::size_t bytes) {
  if (device == kHost) {
    host_.add(bytes);
    return true;
  }
  Card* const card = Card::of(device);
  const auto turn = card ? std::unique_lock(*card) : std::unique_lock<Card>();
  if (bytes > available(device)) return false;
  if (card) card->add_private(bytes);
  devices_[device].add(bytes);
  total_.add(bytes);
  return true;
}

void Machine::refund(int device, std::size_t bytes, bool on_card) {
  if (device == kHost) {
    host_.current -= bytes;
    return;
  }
  if (Card* card = Card::of(device); card && on_card) card->add_private(-std::ptrdiff_t(bytes));
  devices_[device].current -= bytes;
  total_.current -= bytes;
}

std::size_t Machine::available(int device) const {
  const Card* const card = Card::of(device);
  const std::size_t used = (card ? card->used() : devices_[device].current) + neighbours_[device];
  return device_capacity() - std::min(used, device_capacity());
}

CUresult Machine::set_neighbour(int device, std::size_t bytes) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  if (bytes > available(device) + neighbours_[device]) return CUDA_ERROR_OUT_OF_MEMORY;
  neighbours_[device] = bytes;
  return CUDA_SUCCESS;
}

CUresult Machine::allocate(Address* address, std::size_t size) {
  if (!address) return CUDA_ERROR_INVALID_VALUE;
  if (!is_device(current_device)) return CUDA_ERROR_NO_DEVICE;
  if (CUresult error = forbid_during_capture()) return error;
  *address = 0;
  if (size == 0) return CUDA_SUCCESS;
  if (size > device_capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::size_t rounded = round_up(size, kGranularity);
  const Address base = map_aligned(rounded, kGranularity, PROT_READ | PROT_WRITE);
  if (!base) return CUDA_ERROR_OUT_OF_MEMORY;
  if (!charge(current_device, rounded)) {
    munmap(to_pointer(base), rounded);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  allocations_[base] = {size, current_device, 0};
  count_work("malloc", rounded);
  *address = base;
  return CUDA_SUCCESS;
}

CUresult Machine::free(Address address) {
  if (CUresult error = forbid_during_capture()) return error;
  if (!address) return CUDA_SUCCESS;
  const auto found = allocations_.find(address);
  if (found == allocations_.end() || found->second.freed) return CUDA_ERROR_INVALID_VALUE;
  if (found->second.storage && !found->second.storage->is_own()) return CUDA_ERROR_INVALID_VALUE;
  if (!found->second.pool) finish_device(found->second.device);
  settle_accounts(found->second);
  discard(address);
  return CUDA_SUCCESS;
}

void Machine::settle_accounts(Allocation& allocation) {
  allocation.freed = true;
  if (!allocation.pool) {
    count_work("free", round_up(allocation.size, kGranularity));
    return refund(allocation.device, round_up(allocation.size, kGranularity), !allocation.storage);
  }
  Pool& pool = pools_[allocation.pool];
  pool.used.current -= allocation.size;
  if (pool.destroyed) shrink(pool, 0);
}

void Machine::discard(Address address) {
  const Allocation allocation = allocations_.extract(address).mapped();
  munmap(to_pointer(address), round_up(allocation.size, allocation.pool ? page_size() : kGranularity));
}

CUresult Machine::memory_info(std::size_t* free_bytes, std::size_t* total_bytes) {
  if (!is_device(current_device)) return CUDA_ERROR_NO_DEVICE;
  if (free_bytes) *free_bytes = available(current_device);
  if (total_bytes) *total_bytes = device_capacity();
  return CUDA_SUCCESS;
}

std::optional<Region> Machine::region_at(Address address) const {
  if (const auto found = containing(allocations_, address); found != allocations_.end()) {
    return Region{found->first, found->second.size, found->second.device};
  }
  if (const auto found = containing(mappings_, address); found != mappings_.end()) {
    return Region{found->first, found->second.size, physicals_.at(found->second.physical).storage->device()};
  }
  if (const auto found = containing(host_allocations_, address); found != host_allocations_.end()) {
    return Region{found->first, found->second.size, kHost};
  }
  return std::nullopt;
}

// Peers

CUresult Machine::enable_peer_access(int owner) {
  if (!is_device(owner) || owner == current_device) return CUDA_ERROR_INVALID_DEVICE;
  return peers_.insert({current_device, owner}).second ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}

// Chunks, pools and pages each have their own way of being opened to a peer.
bool Machine::can_access(int device, Address address, std::size_t size) const {
  const auto found = containing(allocations_, address);
  if (found == allocations_.end()) return is_mapped(address, size, device);
  const Allocation& allocation = found->second;
  if (!fits(*found, address, size)) return false;
  if (allocation.device == device) return true;
  return allocation.pool ? pools_.at(allocation.pool).peers.count(device) : peers_.count({device, allocation.device});
}

// Pinned host memory

CUresult Machine::allocate_host(void** pointer, std::size_t size) {
  if (!pointer) return CUDA_ERROR_INVALID_VALUE;
  *pointer = nullptr;
  if (size == 0) return CUDA_SUCCESS;
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, kAnonymous, -1, 0);
  if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  madvise(memory, size, MADV_NOHUGEPAGE);
  host_allocations_[Address(memory)] = {size, false};
  host_.add(size);
  *pointer = memory;
  return CUDA_SUCCESS;
}

CUresult Machine::free_host(void* pointer) {
  if (!pointer) return CUDA_SUCCESS;
  const auto found = host_allocations_.find(Address(pointer));
  if (found == host_allocations_.end() || found->second.registered) return CUDA_ERROR_INVALID_VALUE;
  note_release(found->first, found->second.size);
  munmap(pointer, found->second.size);
  host_.current -= found->second.size;
  host_allocations_.erase(found);
  return CUDA_SUCCESS;
}

CUresult Machine::register_host(void* pointer, std::size_t size) {
  if (!pointer || size == 0) return CUDA_ERROR_INVALID_VALUE;
  if (overlaps(host_allocations_, Address(pointer), size)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  host_allocations_[Address(pointer)] = {size, true};
  host_.add(size);
  return CUDA_SUCCESS;
}

CUresult Machine::unregister_host(void* pointer) {
  const auto found = host_allocations_.find(Address(pointer));
  if (found == host_allocations_.end() || !found->second.registered) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  host_.current -= found->second.size;
  host_allocations_.erase(found);
  return CUDA_SUCCESS;
}

}  // namespace nullgpu
