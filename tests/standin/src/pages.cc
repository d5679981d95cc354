// Virtual memory management.
#include <algorithm>

#include "machine.h"
#include "ranges.h"

namespace nullgpu {

CUresult Machine::reserve_addresses(Address* address, std::size_t size, std::size_t alignment, Address hint) {
  if (!address || size == 0 || size % page_size() || hint % page_size() || (alignment & (alignment - 1))) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const Address base = map_aligned(size, std::max(alignment, kGranularity), PROT_NONE, hint);
  if (!base) return CUDA_ERROR_OUT_OF_MEMORY;
  reservations_[base] = {size};
  *address = base;
  return CUDA_SUCCESS;
}

CUresult Machine::free_addresses(Address address, std::size_t size) {
  const auto found = reservations_.find(address);
  if (found == reservations_.end() || found->second.size != size || overlaps(mappings_, address, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  munmap(to_pointer(address), size);
  reservations_.erase(found);
  return CUDA_SUCCESS;
}

CUresult Machine::create_physical(Handle* handle, std::size_t size, int device, bool exportable) {
  if (!handle || size == 0 || size % kGranularity) return CUDA_ERROR_INVALID_VALUE;
  if (device != kHost && !is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  if (device != kHost && size > device_capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
  std::shared_ptr<Storage> storage = Storage::create(size, device);
  if (!storage) return CUDA_ERROR_OPERATING_SYSTEM;
  if (!charge(device, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = new_handle();
  physicals_[*handle] = {std::move(storage), exportable};
  count_work("create", size);
  return CUDA_SUCCESS;
}

CUresult Machine::export_physical(int* descriptor, Handle handle) {
  const auto found = physicals_.find(handle);
  if (!descriptor || found == physicals_.end() || found->second.references == 0 || !found->second.exportable) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const int shared = Storage::share(found->second.storage);
  if (shared < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  *descriptor = shared;
  count_work("export", found->second.storage->size());
  return CUDA_SUCCESS;
}

CUresult Machine::import_physical(Handle* handle, int descriptor) {
  if (!handle) return CUDA_ERROR_INVALID_VALUE;
  std::shared_ptr<Storage> storage = Storage::open(descriptor);
  if (!storage) return CUDA_ERROR_OPERATING_SYSTEM;
  count_work("import", storage->size());
  *handle = new_handle();
  physicals_[*handle] = {std::move(storage), true};
  return CUDA_SUCCESS;
}

// The ledger counts memory for the process that created it, until that process has let go of it.
void Machine::free_physical_if_unused(Handle handle) {
  const Physical& physical = physicals_.at(handle);
  if (physical.references || physical.mappings) return;
  const Storage& storage = *physical.storage;
  if (storage.is_own() && physical.storage.use_count() == 1) {
    refund(storage.device(), storage.size(), !storage.is_shared());
  }
  count_work("release", storage.size());
  physicals_.erase(handle);
}

CUresult Machine::release_physical(Handle handle) {
  const auto found = physicals_.find(handle);
  if (found == physicals_.end() || found->second.references == 0) return CUDA_ERROR_INVALID_VALUE;
  --found->second.references;
  free_physical_if_unused(handle);
  return CUDA_SUCCESS;
}

CUresult Machine::retain_physical(Handle* handle, Address address) {
  const auto found = containing(mappings_, address);
  if (!handle || found == mappings_.end()) return CUDA_ERROR_INVALID_VALUE;
  *handle = found->second.physical;
  ++physicals_.at(*handle).references;
  return CUDA_SUCCESS;
}

CUresult Machine::map(Address address, std::size_t size, Handle handle) {
  const auto physical = physicals_.find(handle);
  const auto reservation = containing(reservations_, address);
  if (size == 0 || size % kGranularity || address % kGranularity || physical == physicals_.end() ||
      physical->second.references == 0 || reservation == reservations_.end() || !fits(*reservation, address, size) ||
      overlaps(mappings_, address, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const Storage& storage = *physical->second.storage;
  if (size != storage.size()) return size < storage.size() ? CUDA_ERROR_NOT_SUPPORTED : CUDA_ERROR_INVALID_VALUE;
  if (!storage.map_at(address)) return CUDA_ERROR_OUT_OF_MEMORY;
  count_work("map", size);
  ++physical->second.mappings;
  mappings_[address] = {size, handle, {}};
  return CUDA_SUCCESS;
}

// Whether the range is exactly one mapping or several adjacent ones.
bool Machine::is_whole_mappings(Address address, std::size_t size) const {
  std::size_t covered = 0;
  for (auto mapping = mappings_.find(address); covered < size; ++mapping) {
    if (mapping == mappings_.end() || mapping->first != address + covered) return false;
    covered += mapping->second.size;
  }
  return size > 0 && covered == size;
}

CUresult Machine::unmap(Address address, std::size_t size) {
  if (!is_whole_mappings(address, size)) return CUDA_ERROR_INVALID_VALUE;
  if (mmap(to_pointer(address), size, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0) == MAP_FAILED) {
    return CUDA_ERROR_OPERATING_SYSTEM;
  }
  note_release(address, size);
  for (auto mapping = mappings_.find(address); mapping != mappings_.end() && mapping->first < address + size;) {
    const Handle handle = mapping->second.physical;
    count_work("unmap", mapping->second.size);
    mapping = mappings_.erase(mapping);
    --physicals_.at(handle).mappings;
    free_physical_if_unused(handle);
  }
  return CUDA_SUCCESS;
}

CUresult Machine::set_access(Address address, std::size_t size, int device, bool accessible) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  if (!is_whole_mappings(address, size)) return CUDA_ERROR_INVALID_VALUE;
  if (accessible && mprotect(to_pointer(address), size, PROT_READ | PROT_WRITE) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  for (auto mapping = mappings_.find(address); mapping != mappings_.end() && mapping->first < address + size;
       ++mapping) {
    count_work("set_access", mapping->second.size);
    auto& devices = mapping->second.accessible_from;
    if (accessible) {
      devices.insert(device);
    } else {
      devices.erase(device);
    }
    if (devices.empty()) mprotect(to_pointer(mapping->first), mapping->second.size, PROT_NONE);
  }
  return CUDA_SUCCESS;
}

// Whether the range is mapped throughout, and open to `device` or, without one, to any.
bool Machine::is_mapped(Address address, std::size_t size, std::optional<int> device) const {
  for (Address next = address; next - address < size;) {
    const auto mapping = containing(mappings_, next);
    if (mapping == mappings_.end()) return false;
    const std::set<int>& readers = mapping->second.accessible_from;
    if (device ? !readers.count(*device) : readers.empty()) return false;
    next = mapping->first + mapping->second.size;
  }
  return true;
}

}  // namespace nullgpu
