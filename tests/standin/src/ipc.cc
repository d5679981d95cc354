// Chunks that other processes open.
#include <cstring>

#include "machine.h"
#include "ranges.h"

namespace nullgpu {

// A chunk is private memory until its first export, which moves the contents to storage at the same address.
CUresult Machine::export_chunk(void* handle, Address address) {
  if (!handle || !is_chunk(address)) return CUDA_ERROR_INVALID_VALUE;
  Allocation& chunk = allocations_.at(address);
  if (!chunk.storage) {
    const std::size_t size = round_up(chunk.size, kGranularity);
    const std::shared_ptr<Storage> storage = Storage::create(size, chunk.device);
    const Address staging = storage ? map_aligned(size, kGranularity, PROT_NONE) : 0;
    if (!staging || !storage->map_at(staging)) return CUDA_ERROR_OPERATING_SYSTEM;
    mprotect(to_pointer(staging), size, PROT_READ | PROT_WRITE);
    copy_touched(staging, address, size);
    mremap(to_pointer(staging), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to_pointer(address));
    close(Storage::share(storage));
    chunk.storage = storage;
  }
  if (!chunk.storage->is_own()) return CUDA_ERROR_INVALID_VALUE;
  const Storage::Locator locator = chunk.storage->locator();
  std::memcpy(handle, &locator, sizeof locator);
  return CUDA_SUCCESS;
}

// As with a driver, a process cannot open its own.
CUresult Machine::import_chunk(Address* address, const void* handle) {
  Storage::Locator locator{};
  std::memcpy(&locator, handle, sizeof locator);
  if (locator.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  const std::shared_ptr<Storage> storage = Storage::open(locator);
  if (!address || !storage) return CUDA_ERROR_INVALID_VALUE;
  const Address base = map_aligned(storage->size(), kGranularity, PROT_NONE);
  if (!base || !storage->map_at(base)) return CUDA_ERROR_OUT_OF_MEMORY;
  mprotect(to_pointer(base), storage->size(), PROT_READ | PROT_WRITE);
  allocations_[base] = {storage->size(), storage->device(), 0, false, storage};
  *address = base;
  return CUDA_SUCCESS;
}

CUresult Machine::close_chunk(Address address) {
  const auto found = allocations_.find(address);
  if (found == allocations_.end() || !found->second.storage || found->second.storage->is_own()) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  note_release(address, found->second.size);
  discard(address);
  return CUDA_SUCCESS;
}

}  // namespace nullgpu
