// The plug-in's state, and the life of a block: allocate, record a stream, free.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <warmalloc/process.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "blocks.h"
#include "device_state.h"
#include "history.h"
#include "recovery.h"
#include "versions.h"

namespace warmalloc::pytorch {

class Backend {
 public:
  explicit Backend(caching::CUDAAllocator& native) : native_(native) {}

  // PyTorch's own allocator holds no memory. It still enables peers and opens handles in its own format.
  caching::CUDAAllocator& native() const { return native_; }
  BlockTable& blocks() { return blocks_; }
  History& history() { return history_; }
  Recovery& recovery() { return recovery_; }
  std::deque<DeviceState>& devices() { return devices_; }
  bool is_initialized() const { return initialized_; }

  void initialize(int device_count) {
    const std::lock_guard lock(mutex_);
    if (initialized_) return;
    native_.init(device_count);
    blocks_.set_device_count(device_count);
    for (int index = 0; index < device_count; ++index) devices_.emplace_back(index, blocks_, history_);
    initialized_ = true;
  }

  DeviceState& device(c10::DeviceIndex index) {
    TORCH_CHECK(index >= 0 && static_cast<std::size_t>(index) < devices_.size(), "Invalid device argument ",
                static_cast<int>(index), ": did you call init?");
    return devices_[index];
  }

  void* allocate(std::size_t bytes, c10::DeviceIndex index, cudaStream_t stream) {
    if (bytes == 0) return nullptr;
    DeviceState& state = device(index);
    Block block = describe(bytes, state, stream);
    void* pointer = nullptr;
    try {
      pointer = state.place(block);
    } catch (const OutOfMemory& failure) {
      pointer = recovery_.recover(state, block, failure);
    }
    adopt(pointer, std::move(block));
    return pointer;
  }

  Block describe(std::size_t bytes, DeviceState& state, cudaStream_t stream) {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes < kExbibyte,
                     "CUDA out of memory. Tried to allocate more than 1EB memory.");
    const std::size_t alignment = state.gpu.allocator().options().alignment;
    return {state.gpu.index(),
            stream,
            bytes,
            (bytes + alignment - 1) & ~(alignment - 1),
            state.routes.pool_for(stream),
            history_.watched() ? history_.gather(caching::RecordContext::STATE) : nullptr};
  }

  // Books a block that has just been placed.
  void adopt(void* pointer, Block block) {
    if (history_.watched()) {
      devices_[block.device].segment_log.catch_up(block.context);
      history_.record(History::Entry::ALLOC, pointer, block, block.context);
    }
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(pointer));
    }
    const c10::DeviceIndex index = block.device;
    const auto change = static_cast<std::int64_t>(block.size);
    blocks_.add(pointer, std::move(block));
    tell_profiler(pointer, change, index);
  }

  void free(void* pointer) {
    if (pointer == nullptr) return;
    Block block = disown(pointer);
    DeviceState& state = devices_[block.device];
    if (block.users.empty()) return state.give_back(pointer, block);
    // An event on a stream that is being captured would say nothing of its real work.
    state.captures.when_closed([&state, pointer, block = std::move(block)] { state.give_back(pointer, block); });
  }

  void record_stream(void* pointer, c10::cuda::CUDAStream stream) {
    const std::optional<Block> block = blocks_.find(pointer);
    if (!block) return;  // An empty tensor, or memory whose owner looks after it.
    const bool is_local = stream.device_index() == block->device;
    if (is_local && as_segments(block->pool) == nullptr) {
      Gpu& gpu = devices_[block->device].gpu;
      gpu.allocator().record_stream(pointer, gpu.introduce(stream));
    } else if (!is_local || stream.stream() != block->stream) {
      blocks_.add_user(pointer, stream);
    }
  }

  // A MemPool is made on one device, and may be used on any.
  void announce_mem_pool(c10::MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    mem_pools_.insert(id);
  }

  Pools::Owner owner_of(c10::MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    return mem_pools_.contains(id) ? Pools::Owner::mem_pool : Pools::Owner::graphs;
  }

 private:
  static constexpr std::size_t kExbibyte = std::size_t{1} << 60;

  // The reverse of adopt. It comes before the memory is given back, after which another thread may get the address.
  Block disown(void* pointer) {
    std::optional<Block> block = blocks_.remove(pointer);
    TORCH_CHECK(block.has_value(), "invalid device pointer: ", pointer);
    if (history_.watched()) {
      const Context context = history_.gather(caching::RecordContext::ALL);
      history_.record(History::Entry::FREE_REQUESTED, pointer, *block, context ? context : block->context);
      history_.record(History::Entry::FREE_COMPLETED, pointer, *block, context ? context : block->context);
    }
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(pointer));
    }
    tell_profiler(pointer, -static_cast<std::int64_t>(block->size), block->device);
    return std::move(*block);
  }

  void tell_profiler(void* pointer, std::int64_t change, c10::DeviceIndex index) const {
    if (!c10::memoryProfilingEnabled()) return;
    c10::reportMemoryUsageToProfiler(pointer, change, blocks_.allocated(index), reserved(index),
                                     c10::Device(c10::kCUDA, index));
  }

  caching::CUDAAllocator& native_;
  BlockTable blocks_;
  History history_;
  Recovery recovery_{blocks_, history_};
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
