// The plug-in's state, and the life of a block: allocate, record a stream, free, or run out of memory.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <warmalloc/process.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <deque>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "blocks.h"
#include "gpu.h"
#include "history.h"
#include "pools.h"
#include "reports.h"
#include "versions.h"

namespace warmalloc::pytorch {

struct DeviceState {
  DeviceState(c10::DeviceIndex index, caching::CUDAAllocator& native, caching::CUDAAllocator& segment_source)
      : gpu(index), pools(gpu, native, segment_source) {}

  Gpu gpu;
  Pools pools;
  StatsReport report;
};

class Backend {
 public:
  explicit Backend(caching::CUDAAllocator& native) : native_(native) {}

  caching::CUDAAllocator& native() const { return native_; }
  BlockTable& blocks() { return blocks_; }
  History& history() { return history_; }
  std::deque<DeviceState>& devices() { return devices_; }
  bool is_initialized() const { return initialized_; }

  void initialize(int device_count, caching::CUDAAllocator& segment_source) {
    const std::lock_guard lock(mutex_);
    if (initialized_) return;
    native_.init(device_count);
    // NCCL registers a pool's segments when it hears of them.
    native_.attachAllocatorTraceTracker([this](const History::Entry& entry) {
      if (entry.action_ == History::Entry::SEGMENT_ALLOC || entry.action_ == History::Entry::SEGMENT_FREE) {
        history_.record(entry);
      }
    });
    blocks_.set_device_count(device_count);
    for (int index = 0; index < device_count; ++index) devices_.emplace_back(index, native_, segment_source);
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
      pointer = place(state, block);
    } catch (const OutOfMemory& failure) {
      pointer = recover(state, block, failure);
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
            state.pools.route(stream),
            history_.watched() ? history_.gather(caching::RecordContext::STATE) : nullptr};
  }

  // Books a block that has just been placed.
  void adopt(void* pointer, Block block) {
    if (history_.watched()) history_.record(History::Entry::ALLOC, pointer, block, block.context);
    const auto* sanitizer = c10::impl::GPUTrace::get_trace();
    if (sanitizer != nullptr && block.pool == kNoPool) {  // The native allocator tells it of the others.
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(pointer));
    }
    const c10::DeviceIndex index = block.device;
    const auto change = static_cast<std::int64_t>(block.size);
    blocks_.add(pointer, std::move(block));
    tell_profiler(pointer, change, index);
  }

  // The reverse of adopt. It comes before the memory is given back, after which another thread may get the address.
  Block disown(void* pointer) {
    std::optional<Block> block = blocks_.remove(pointer);
    TORCH_CHECK(block.has_value(), "invalid device pointer: ", pointer);
    if (history_.watched()) {
      const Context context = history_.gather(caching::RecordContext::ALL);
      history_.record(History::Entry::FREE_REQUESTED, pointer, *block, context ? context : block->context);
      history_.record(History::Entry::FREE_COMPLETED, pointer, *block, context ? context : block->context);
    }
    tell_profiler(pointer, -static_cast<std::int64_t>(block->size), block->device);
    return std::move(*block);
  }

  void free(void* pointer) {
    if (pointer == nullptr) return;
    const Block block = disown(pointer);
    if (block.pool != kNoPool) {
      const auto hidden = hide_profiler();
      native_.raw_delete(pointer);
      return;
    }
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(pointer));
    }
    Gpu& gpu = devices_[block.device].gpu;
    for (const c10::cuda::CUDAStream& peer : block.peer_users) gpu.allocator().record_stream(pointer, gpu.follow(peer));
    gpu.allocator().deallocate(pointer);
  }

  void record_stream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
    void* const pointer = data.get();
    const std::optional<Block> block = blocks_.find(pointer);
    if (!block) return;  // An empty tensor, or memory whose owner looks after it.
    if (block->pool != kNoPool) {
      c10::DataPtr native_view(pointer, pointer, native_.raw_deleter(), data.device());
      const auto keep_block = c10::make_scope_exit([&] { native_view.release_context(); });
      native_.recordStream(native_view, stream);
    } else if (stream.device_index() != block->device) {
      blocks_.add_peer_user(pointer, stream);
    } else {
      Gpu& gpu = devices_[block->device].gpu;
      gpu.allocator().record_stream(pointer, gpu.introduce(stream));
    }
  }

  void observe_out_of_memory(caching::OutOfMemoryObserver observer) {
    const std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

 private:
  static constexpr std::size_t kExbibyte = std::size_t{1} << 60;

  void* place(DeviceState& state, const Block& block) {
    if (block.pool == kNoPool) return state.gpu.allocator().allocate(block.requested, block.stream);
    return state.pools.allocate([&] { return native_.raw_alloc_with_stream(block.requested, block.stream); });
  }

  // warmalloc has tried all that it can. What is left is memory that only PyTorch knows to be idle.
  [[gnu::noinline]] void* recover(DeviceState& state, Block& block, OutOfMemory failure) {
    if (state.pools.is_capturing()) fail(state, block, failure);
    if (release_idle_memory(state)) {
      state.report.count_retry();
      try {
        return place(state, block);
      } catch (const OutOfMemory& again) {
        failure = again;
      }
    }
    if (block.pool == kNoPool) {
      if (const auto [pointer, pool] = state.pools.borrow(block.requested, block.stream); pointer != nullptr) {
        block.pool = pool;
        return pointer;
      }
    }
    fail(state, block, failure);
  }

  // Tensors that other processes have finished with, and the segments of pools that are gone.
  bool release_idle_memory(DeviceState& state) {
    bool released = false;
    for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      released |= c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    }
    const auto pool_bytes = [&] { return native_.getDeviceStats(state.gpu.index()).reserved_bytes[kAll].current; };
    const std::int64_t before = pool_bytes();
    if (before > 0) native_.emptyCache();
    return released || pool_bytes() < before;
  }

  [[noreturn]] void fail(DeviceState& state, const Block& block, const OutOfMemory& failure) {
    const OutOfMemory::Details& details = failure.details();
    state.report.count_failure();
    // An entry of this kind has the free bytes where the others have an address.
    history_.record(History::Entry::OOM, reinterpret_cast<void*>(details.device_free), block, block.context);
    c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(block.size), allocated(block.device), details.reserved,
                                     c10::Device(c10::kCUDA, block.device));
    std::unique_lock lock(mutex_);
    const std::vector<caching::OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    for (const caching::OutOfMemoryObserver& observer : observers) {
      observer(block.device, block.size, details.limit != 0 ? details.limit : details.device_total,
               details.device_free);
    }
    // Batch-size finders look for these first words.
    C10_THROW_ERROR(OutOfMemoryError, std::string("CUDA out of memory. ") + failure.what());
  }

  std::size_t allocated(c10::DeviceIndex index) const { return blocks_.counters(index).size[kAll].current; }

  void tell_profiler(void* pointer, std::int64_t change, c10::DeviceIndex index) const {
    if (!c10::memoryProfilingEnabled()) return;
    c10::reportMemoryUsageToProfiler(pointer, change, allocated(index), reserved(index),
                                     c10::Device(c10::kCUDA, index));
  }

  caching::CUDAAllocator& native_;
  BlockTable blocks_;
  History history_;
  std::deque<DeviceState> devices_;  // Fixed once initialized.
  std::atomic<bool> initialized_ = false;
  std::mutex mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

}  // namespace warmalloc::pytorch
