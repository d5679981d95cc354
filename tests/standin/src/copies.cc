// Copies and fills: the only work on a stream that touches memory.
#include <algorithm>
#include <cstring>

#include "machine.h"
#include "ranges.h"

namespace nullgpu {

// A range that starts in device memory must be backed throughout. Any other is taken for host memory.
bool Machine::is_usable(Address address, std::size_t size) const {
  if (const auto found = containing(allocations_, address); found != allocations_.end()) {
    return fits(*found, address, size);
  }
  if (containing(reservations_, address) == reservations_.end()) return address != 0;
  return is_mapped(address, size, std::nullopt);
}

// Memory may be freed or unmapped between the queueing of work and its turn, and then the device faults.
bool Machine::is_still_backed(Address address, std::size_t size) {
  if (region_at(address) && is_usable(address, size)) return true;
  fault_ = CUDA_ERROR_ILLEGAL_ADDRESS;
  return false;
}

void Machine::move_bytes(Address to, Address from, std::size_t size) {
  if (size <= copy_limit()) {
    std::memmove(to_pointer(to), to_pointer(from), size);
  } else if (const auto target = region_at(to); !target || target->device == kHost) {
    // Scalars read back as zero even when the limit is zero.
    std::memset(to_pointer(to), 0, std::min(size, page_size()));
  }
}

CUresult Machine::copy(Address to, Address from, std::size_t size, CUstream stream, bool wait) {
  if (size == 0) return CUDA_SUCCESS;
  if (!is_usable(to, size) || !is_usable(from, size)) return CUDA_ERROR_INVALID_VALUE;
  const bool to_pageable = !region_at(to);
  const bool from_pageable = !region_at(from);
  std::shared_ptr<Queue> queue;
  if (CUresult error = open_queue(stream, queue)) return error;
  // Pageable memory may be gone once the call has returned, so no graph keeps such a copy.
  if (queue->capture && (to_pageable || from_pageable)) {
    move_bytes(to, from, size);
    return CUDA_SUCCESS;
  }
  const CUresult result = submit(stream, [=] {
    if ((to_pageable || is_still_backed(to, size)) && (from_pageable || is_still_backed(from, size))) {
      move_bytes(to, from, size);
    }
  });
  if (result == CUDA_SUCCESS && (wait || to_pageable || from_pageable)) run_until(end_of(queue));
  return result ? result : fault_;
}

CUresult Machine::fill(Address to, int value, std::size_t size, CUstream stream) {
  if (size == 0) return CUDA_SUCCESS;
  if (!is_usable(to, size) || !region_at(to)) return CUDA_ERROR_INVALID_VALUE;
  return submit(stream, [=] {
    if (is_still_backed(to, size) && size <= copy_limit()) std::memset(to_pointer(to), value, size);
  });
}

}  // namespace nullgpu
