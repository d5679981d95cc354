// Copies and fills: the only work on a stream that touches memory.
#include <algorithm>
#include <cstring>

#include "machine.h"
#include "ranges.h"

namespace nullgpu {
namespace {

// Tells which pages of a range were ever touched. The others read as zero.
class TouchedPages {
 public:
  TouchedPages(Address address, std::size_t size)
      : first_(address / page_), pages_((address + size - 1) / page_ + 1 - first_) {
    if (mincore(to_pointer(first_ * page_), pages_.size() * page_, pages_.data()) != 0) pages_.assign(pages_.size(), 1);
  }

  bool none() const { return std::memchr(pages_.data(), 1, pages_.size()) == nullptr; }
  // `size` is at most a page.
  bool any(Address address, std::size_t size) const {
    return pages_[address / page_ - first_] || pages_[(address + size - 1) / page_ - first_];
  }

 private:
  std::size_t page_ = page_size();
  std::size_t first_;
  std::vector<unsigned char> pages_;
};

}  // namespace

void copy_touched(Address to, Address from, std::size_t size) {
  constexpr std::size_t kPiece = std::size_t{16} << 20;
  const std::size_t page = page_size();
  for (std::size_t begin = 0; begin < size; begin += kPiece) {
    const std::size_t end = std::min(size, begin + kPiece);
    const TouchedPages source(from + begin, end - begin);
    const TouchedPages target(to + begin, end - begin);
    if (source.none() && target.none()) continue;
    for (std::size_t offset = begin; offset < end; offset += page) {
      const std::size_t part = std::min(page, end - offset);
      if (source.any(from + offset, part)) {
        std::memcpy(to_pointer(to + offset), to_pointer(from + offset), part);
      } else if (target.any(to + offset, part)) {
        std::memset(to_pointer(to + offset), 0, part);
      }
    }
  }
}

// A range that starts in device or pinned memory must be backed throughout. Any other is taken for host memory.
bool Machine::is_usable(Address address, std::size_t size) const {
  if (const auto found = containing(allocations_, address); found != allocations_.end()) {
    return fits(*found, address, size);
  }
  if (const auto found = containing(host_allocations_, address); found != host_allocations_.end()) {
    return found->second.registered || fits(*found, address, size);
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
  const auto is_pinned = [this](Address address) {
    return containing(host_allocations_, address) != host_allocations_.end();
  };
  if (size <= copy_limit()) {
    std::memmove(to_pointer(to), to_pointer(from), size);
  } else if (copy_limit() != 0 && region_at(to) && region_at(from) && is_pinned(to) != is_pinned(from)) {
    copy_touched(to, from, size);
  } else if (const auto target = region_at(to); !target || target->device == kHost) {
    // Scalars read back as zero even when the limit is zero.
    std::memset(to_pointer(to), 0, std::min(size, page_size()));
  }
}

// The driver reaches another device's chunks through the host, but not its pages or pools.
bool Machine::is_closed_to(int device, Address address, std::size_t size) const {
  const auto found = containing(allocations_, address);
  const bool needs_grant =
      found != allocations_.end() ? found->second.pool != 0 : containing(mappings_, address) != mappings_.end();
  return needs_grant && !can_access(device, address, size);
}

CUresult Machine::copy(Address to, Address from, std::size_t size, CUstream stream, bool wait) {
  const auto on_device = [this](Address address) { return region_at(address) && region_at(address)->device != kHost; };
  const std::shared_ptr<Queue> queue = find_queue(stream);
  if (!queue || !on_device(to) || !on_device(from)) return queue_copy(to, from, size, stream, wait);
  if (is_closed_to(queue->device, to, size) || is_closed_to(queue->device, from, size)) return CUDA_ERROR_INVALID_VALUE;
  return queue_copy(to, from, size, stream, wait);
}

CUresult Machine::copy_between(Address to, int to_device, Address from, int from_device, std::size_t size,
                               CUstream stream) {
  if (is_closed_to(to_device, to, size) || is_closed_to(from_device, from, size)) return CUDA_ERROR_INVALID_VALUE;
  return queue_copy(to, from, size, stream, false);
}

CUresult Machine::queue_copy(Address to, Address from, std::size_t size, CUstream stream, bool wait) {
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
  if (result) return result;
  note_access(queue, from, size, false);
  note_access(queue, to, size, true);
  if (wait || to_pageable || from_pageable) block_until(end_of(queue));
  return fault_;
}

CUresult Machine::fill(Address to, int value, std::size_t size, CUstream stream) {
  if (size == 0) return CUDA_SUCCESS;
  if (!is_usable(to, size) || !region_at(to)) return CUDA_ERROR_INVALID_VALUE;
  const std::shared_ptr<Queue> queue = find_queue(stream);
  if (queue && is_closed_to(queue->device, to, size)) return CUDA_ERROR_INVALID_VALUE;
  const CUresult result = submit(stream, [=] {
    if (is_still_backed(to, size) && size <= copy_limit()) std::memset(to_pointer(to), value, size);
  });
  if (result == CUDA_SUCCESS) note_access(queue, to, size, true);
  return result;
}

}  // namespace nullgpu
