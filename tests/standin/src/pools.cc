// Stream-ordered pools.
#include <algorithm>

#include "machine.h"
#include "ranges.h"

namespace nullgpu {
namespace {

constexpr std::size_t kPoolChunk = std::size_t{32} << 20;

}  // namespace

CUresult Machine::create_pool(Handle* pool, int device, std::size_t max_size) {
  if (!pool || !is_device(device)) return CUDA_ERROR_INVALID_VALUE;
  *pool = new_handle();
  pools_[*pool].device = device;
  pools_[*pool].max_size = max_size;
  return CUDA_SUCCESS;
}

bool Machine::is_pool(Handle pool) const { return pools_.count(pool) && !pools_.at(pool).destroyed; }

// Its memory goes back as its last blocks are freed.
CUresult Machine::destroy_pool(Handle handle) {
  if (!is_pool(handle) || handle == default_pool(pools_[handle].device)) return CUDA_ERROR_INVALID_VALUE;
  pools_[handle].destroyed = true;
  shrink(pools_[handle], 0);
  return CUDA_SUCCESS;
}

CUresult Machine::set_pool_access(Handle pool, int device, bool accessible) {
  if (!is_pool(pool)) return CUDA_ERROR_INVALID_VALUE;
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  if (accessible) {
    pools_[pool].peers.insert(device);
  } else {
    pools_[pool].peers.erase(device);
  }
  return CUDA_SUCCESS;
}

// The block stays addressable until the stream gets there.
CUresult Machine::free_async(Address address, CUstream stream) {
  if (!address) return CUDA_SUCCESS;
  const auto found = allocations_.find(address);
  if (found == allocations_.end() || found->second.freed) return CUDA_ERROR_INVALID_VALUE;
  std::shared_ptr<Queue> queue;
  if (CUresult error = open_queue(stream, queue)) return error;
  settle_accounts(found->second);
  if (queue->capture) {
    discard(address);
  } else {
    enqueue(queue, [this, address] { discard(address); });
  }
  return CUDA_SUCCESS;
}

CUresult Machine::allocate_from_pool(Address* address, std::size_t size, Handle handle) {
  if (!address || !is_pool(handle)) return CUDA_ERROR_INVALID_VALUE;
  *address = 0;
  if (size == 0) return CUDA_SUCCESS;
  if (size > device_capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
  Pool& pool = pools_[handle];
  const std::size_t needed = round_up(pool.used.current + size, kPoolChunk);
  if (needed > pool.reserved.current) {
    const std::size_t growth = needed - pool.reserved.current;
    if ((pool.max_size && needed > pool.max_size) || !charge(pool.device, growth)) return CUDA_ERROR_OUT_OF_MEMORY;
    pool.reserved.add(growth);
  }
  *address = map_aligned(round_up(size, page_size()), page_size(), PROT_READ | PROT_WRITE);
  if (!*address) return CUDA_ERROR_OUT_OF_MEMORY;
  pool.used.add(size);
  allocations_[*address] = {size, pool.device, handle};
  return CUDA_SUCCESS;
}

void Machine::shrink(Pool& pool, std::size_t keep) {
  if (keep >= pool.reserved.current) return;
  const std::size_t kept = round_up(std::max(keep, pool.used.current), kPoolChunk);
  refund(pool.device, pool.reserved.current - kept);
  pool.reserved.current = kept;
}

CUresult Machine::trim_pool(Handle pool, std::size_t keep) {
  if (!is_pool(pool)) return CUDA_ERROR_INVALID_VALUE;
  shrink(pools_[pool], keep);
  return CUDA_SUCCESS;
}

CUresult Machine::get_pool_attribute(Handle handle, int attribute, void* value) {
  if (!value || !is_pool(handle)) return CUDA_ERROR_INVALID_VALUE;
  const Pool& pool = pools_[handle];
  auto* bytes = static_cast<std::uint64_t*>(value);
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: *bytes = pool.release_threshold; break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: *bytes = pool.reserved.current; break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: *bytes = pool.reserved.peak; break;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: *bytes = pool.used.current; break;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: *bytes = pool.used.peak; break;
    default: *static_cast<int*>(value) = 1;  // The reuse policies.
  }
  return CUDA_SUCCESS;
}

CUresult Machine::set_pool_attribute(Handle handle, int attribute, const void* value) {
  if (!value || !is_pool(handle)) return CUDA_ERROR_INVALID_VALUE;
  Pool& pool = pools_[handle];
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: pool.release_threshold = *static_cast<const std::uint64_t*>(value); break;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: pool.reserved.peak = pool.reserved.current; break;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: pool.used.peak = pool.used.current; break;
  }
  return CUDA_SUCCESS;
}

}  // namespace nullgpu
