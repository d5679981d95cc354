// The plug-in's state, and the life of a block: allocate, record a stream, free.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <warmalloc/process.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "alloc_conf.h"
#include "gpu.h"
#include "history.h"
#include "own_source.h"
#include "pools.h"
#include "recovery.h"
#include "uncached.h"
#include "versions.h"

namespace warmalloc::pytorch {

inline thread_local bool requests_are_cold = false;  // Set within warmalloc.torch.cold().

class Backend {
 public:
  struct DeviceState {
    DeviceState(c10::DeviceIndex index, History& history) : gpu(index, history) {}

    Gpu gpu;
    Pools pools{gpu};
  };

  explicit Backend(caching::CUDAAllocator& native) : native_(native) {}

  // PyTorch's own allocator holds no memory. It still enables peers and opens handles in its own format.
  caching::CUDAAllocator& native() const { return native_; }
  History& history() { return history_; }
  Recovery& recovery() { return recovery_; }
  Uncached& uncached() { return uncached_; }
  std::deque<DeviceState>& devices() { return devices_; }
  bool is_initialized() const { return initialized_; }

  void initialize(int device_count) {
    const std::lock_guard lock(mutex_);
    if (initialized_) return;
    native_.init(device_count);
    for (int index = 0; index < device_count; ++index) devices_.emplace_back(index, history_);
    initialized_ = true;
  }

  DeviceState& device(c10::DeviceIndex index) {
    TORCH_CHECK(index >= 0 && static_cast<std::size_t>(index) < devices_.size(), "Invalid device argument ",
                static_cast<int>(index), ": did you call init?");
    return devices_[index];
  }

  // Blocks

  void* allocate(std::size_t bytes, c10::DeviceIndex index, cudaStream_t stream) {
    if (bytes == 0) return nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, bytes < kExbibyte,
                     "CUDA out of memory. Tried to allocate more than 1EB memory.");
    DeviceState& state = device(index);
    const BlockRequest request{bytes, stream, state.pools.routed_to(stream), requests_are_cold,
                               AllocConf::wants_plain_chunks()};
    if (request.in_chunk) {
      TORCH_WARN_ONCE(
          "expandable_segments is off, so warmalloc serves plain cudaMalloc segments, which CUDA IPC accepts. "
          "They are not planned, and cannot sleep.");
    }
    const Call call(history_.gather(caching::RecordContext::STATE), bytes);
    return traced(recovery_.allocate(state.gpu, state.pools, request));
  }

  void* allocate_uncached(std::size_t bytes) { return bytes != 0 ? traced(uncached_.allocate(bytes)) : nullptr; }

  void allocate_at(void* address, c10::DeviceIndex index, const Block& block) {
    const Call call(block.stack, block.requested);
    traced(device(index).gpu.allocator().allocate_at(block.pool, address, block.requested, block.stream));
  }

  void free(void* pointer) {
    if (pointer == nullptr) return;
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(pointer));
    }
    if (uncached_.free(pointer)) return;
    const Call call(history_.gather(caching::RecordContext::ALL));
    TORCH_CHECK(deallocate(pointer), "invalid device pointer: ", pointer);
  }

  void record_stream(void* pointer, c10::cuda::CUDAStream stream) {
    Gpu* const owner = find_owner(pointer);
    if (owner == nullptr) return;  // An empty tensor, or memory whose owner looks after it.
    Gpu& user = device(stream.device_index()).gpu;
    cudaStream_t handle = &user == owner ? owner->introduce(stream) : stream.stream();
    if (&user != owner && handle == nullptr) handle = user.default_stream_for_peers();
    owner->allocator().record_stream(pointer, handle);
  }

  // The device of a live block of PyTorch's, or null.
  Gpu* find_owner(const void* pointer) {
    for (DeviceState& state : devices_) {
      if (state.gpu.ledger().find(pointer)) return &state.gpu;
    }
    return nullptr;
  }

  Gpu& owner_of(const void* pointer) {
    Gpu* const owner = find_owner(pointer);
    TORCH_CHECK(owner != nullptr, "invalid device pointer: ", pointer);
    return *owner;
  }

  // Pools

  // PyTorch announces a MemPool on one device before it is used on any.
  void retain_mem_pool(c10::DeviceIndex index, c10::MempoolId_t name, const OwnAllocator& own) {
    const auto source = own != nullptr ? std::make_shared<OwnSource>(index, own) : nullptr;
    if (!device(index).pools.retain(name, {.kind = PoolKind::chunks, .source = source})) return;
    const std::lock_guard lock(mutex_);
    mem_pools_.insert(name);
  }

  // A pool that has not been announced belongs to graphs. Whoever chooses another strategy than `planned` expects
  // memory that CUDA IPC accepts, in graphs too.
  PoolKind kind_of(c10::DeviceIndex index, c10::MempoolId_t name) {
    const bool maps = device(index).gpu.allocator().stats().strategy == Strategy::planned;
    const std::lock_guard lock(mutex_);
    return maps && !mem_pools_.contains(name) ? PoolKind::graph : PoolKind::chunks;
  }

 private:
  static constexpr std::size_t kExbibyte = std::size_t{1} << 60;

  // PyTorch's sanitizer is written in Python, so it cannot be told by the observer.
  static void* traced(void* pointer) {
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(pointer));
    }
    return pointer;
  }

  caching::CUDAAllocator& native_;
  History history_;
  Recovery recovery_{history_};
  Uncached uncached_;
  std::deque<DeviceState> devices_;  // Fixed once initialized.
  std::atomic<bool> initialized_ = false;
  std::mutex mutex_;
  std::set<c10::MempoolId_t> mem_pools_;
};

// Never destroyed: tensors are freed until the process ends.
inline Backend* backend = nullptr;

inline void delete_block(void* pointer) { backend->free(pointer); }

inline c10::DataPtr owning(void* pointer, c10::DeviceIndex device) {
  return {pointer, pointer, &delete_block, {c10::kCUDA, device}};
}

}  // namespace warmalloc::pytorch
