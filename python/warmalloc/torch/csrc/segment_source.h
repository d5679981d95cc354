// Where a pool's segments come from: plain chunks of warmalloc's, or the allocator that a MemPool was given.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <warmalloc/process.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "gpu.h"
#include "pool.h"
#include "segment_heap.h"
#include "versions.h"

namespace warmalloc::pytorch {

// A pool's own allocator may be written in Python, so callers hold no lock.
class SegmentSource {
 public:
  using Segment = SegmentHeap::Segment;

  // NOLINTNEXTLINE(performance-move-const-arg): it is a plain pointer only in the oldest release.
  SegmentSource(Gpu& gpu, OwnAllocator own) : gpu_(gpu), own_(std::move(own)) {}

  bool is_own() const { return own_ != nullptr; }

  // One with room for a block of `size`. Throws OutOfMemory.
  Segment allocate(std::size_t size, cudaStream_t stream) {
    Segment segment{0, SegmentHeap::segment_size(size), stream, SegmentHeap::is_small(size)};
    is_own() ? take_own(segment) : take_chunk(segment);
    return segment;
  }

  // The work on it must have finished.
  void free(const Segment& segment) {
    void* const pointer = reinterpret_cast<void*>(segment.address);
    if (is_own()) {
      const c10::cuda::CUDAGuard on_device(gpu_.index());
      own_->raw_delete(pointer);
      return gpu_.quota().refund(segment.size);
    }
    Allocator& allocator = gpu_.allocator();
    allocator.deallocate(pointer);
    allocator.trim_pool(segment.backing);
    allocator.release_pool(segment.backing);
  }

 private:
  // A pool of its own for each segment makes it one whole chunk, as CUDA IPC needs.
  void take_chunk(Segment& segment) {
    Allocator& allocator = gpu_.allocator();
    segment.backing = allocator.create_pool();
    auto undo = c10::make_scope_exit([&] { allocator.release_pool(segment.backing); });
    // No stream is named, since the segment may outlive it.
    segment.address =
        reinterpret_cast<std::uintptr_t>(allocate_from(allocator, segment.backing, segment.size, nullptr));
    undo.release();
  }

  void take_own(Segment& segment) {
    if (!gpu_.quota().charge(segment.size)) refuse(segment.size, OutOfMemory::Cause::limit);
    auto undo = c10::make_scope_exit([&] { gpu_.quota().refund(segment.size); });
    segment.address = ask_own(segment);
    if (segment.address == 0) {
      gpu_.allocator().empty_cache();
      segment.address = ask_own(segment);
    }
    if (segment.address == 0) refuse(segment.size, OutOfMemory::Cause::device);
    undo.release();
  }

  std::uintptr_t ask_own(const Segment& segment) {
    const c10::cuda::CUDAStreamCaptureModeGuard despite_captures(cudaStreamCaptureModeRelaxed);
    auto* const stream = static_cast<cudaStream_t>(segment.stream);
    // PyTorch's own allocator calls only the first, so some allocators lack the second.
    void* const pointer = stream == c10::cuda::getCurrentCUDAStream().stream()
                              ? own_->raw_alloc(segment.size)
                              : own_->raw_alloc_with_stream(segment.size, stream);
    if (pointer == nullptr) cudaGetLastError();  // Or the next kernel's launch would report it.
    return reinterpret_cast<std::uintptr_t>(pointer);
  }

  [[noreturn]] void refuse(std::size_t bytes, OutOfMemory::Cause cause) {
    const Stats now = gpu_.allocator().stats();
    const MemoryInfo info = gpu_.allocator().memory_info();
    const OutOfMemory::Details details{
        .device = gpu_.index(),
        .cause = cause,
        .request = bytes,
        .allocated = now.allocated,
        .reserved = now.reserved,
        .pending = now.pending,
        .limit = gpu_.quota().limit(),
        .device_free = info.device_total - std::min(info.device_total, info.used + info.outside),
        .device_total = info.device_total};
    const auto size = &c10::CachingAllocator::format_size;
    const std::string reason = cause == OutOfMemory::Cause::limit
                                   ? "which would pass the limit of " + size(details.limit)
                                   : "and its allocator refused";
    throw OutOfMemory(details, c10::str("warmalloc: a MemPool with its own allocator needs ", size(bytes),
                                        " on device ", details.device, ", ", reason, "."));
  }

  Gpu& gpu_;
  const OwnAllocator own_;
};

}  // namespace warmalloc::pytorch
