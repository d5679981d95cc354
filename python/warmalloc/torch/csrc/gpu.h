// One device's process-wide allocator, as PyTorch sees it.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <warmalloc/process.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <utility>

#include "explanation.h"
#include "ledger.h"
#include "versions.h"

namespace warmalloc::pytorch {

// PyTorch never destroys its own streams. It gives them odd ids, or 0, and an external stream its address.
inline bool is_permanent(c10::cuda::CUDAStream stream) { return stream.id() == 0 || (stream.id() & 1) != 0; }

inline bool is_being_captured(c10::cuda::CUDAStream stream) {
  if (stream.id() == 0) return false;  // The default stream cannot be, and may not even be asked while another is.
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusActive;
  C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

class Gpu {
 public:
  Gpu(c10::DeviceIndex index, History& history) : index_(index), ledger_(index, history) {}

  c10::DeviceIndex index() const { return index_; }
  Ledger& ledger() { return ledger_; }

  // Made on first use, because it needs a context on the device.
  Allocator& allocator() {
    if (allocator_.load(std::memory_order_acquire) == nullptr) std::call_once(opened_, [this] { open(); });
    return *allocator_.load(std::memory_order_relaxed);
  }

  // Null if nobody in the process has made it yet.
  Allocator* active_allocator() {
    return allocator_ != nullptr || std::ranges::binary_search(active_devices(), index_) ? &allocator() : nullptr;
  }

  // Streams

  // The stream's handle, once the allocator knows whether it is permanent.
  cudaStream_t introduce(c10::cuda::CUDAStream stream) {
    static thread_local std::pair<const Gpu*, c10::StreamId> latest;
    cudaStream_t handle = stream.stream();
    if (const std::pair<const Gpu*, c10::StreamId> key(this, stream.id()); key != latest) {
      if (is_permanent(stream)) allocator().declare_permanent_stream(handle);
      latest = key;
    }
    return handle;
  }

  // A handle by which another device's allocator can name this device's default stream, which null cannot. It is an
  // empty blocking stream, since CUDA orders such a stream after all that is queued on the default one.
  cudaStream_t default_stream_for_peers() {
    std::call_once(stream_made_, [this] {
      const c10::cuda::CUDAGuard on_this(index_);
      const c10::cuda::CUDAStreamCaptureModeGuard despite_captures(cudaStreamCaptureModeRelaxed);
      C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream_for_peers_, cudaStreamDefault));
    });
    return stream_for_peers_;
  }

  // The memory fraction, which is the allocator's limit

  void set_memory_fraction(double fraction) { limit_to(allocator(), fraction); }

  double memory_fraction() {
    const MemoryInfo info = memory_info();
    if (info.total >= part_of(info.device_total, fraction())) return fraction();
    return static_cast<double>(info.total) / static_cast<double>(info.device_total);
  }

  // It makes no allocator: a program may ask about every device, and use one.
  MemoryInfo memory_info() {
    MemoryInfo info = warmalloc::memory_info(index_);
    info.total = std::min(info.total, part_of(info.device_total, fraction()));
    info.free = std::min(info.free, info.total - std::min(info.total, info.used));
    return info;
  }

  // Statistics

  caching::DeviceStats read_statistics() {
    const Stats own = active_allocator() != nullptr ? allocator().stats() : Stats();
    return ledger_.with_statistics([&](const Statistics& statistics) {
      caching::DeviceStats result = statistics.figures;
      set_reserved_by_pool(result, statistics.reserved_by_pool);
      result.num_alloc_retries += as_signed(own.recoveries);
      result.num_sync_all_streams += as_signed(own.waits);
      result.max_split_size = -1;  // PyTorch's word for no maximum.
      return result;
    });
  }

  void reset_peaks() {
    if (Allocator* const made = active_allocator()) made->reset_peak_stats();
    ledger_.with_statistics([](Statistics& statistics) { statistics.reset(&Stat::reset_peak); });
  }

  void reset_totals() {
    const Stats own = active_allocator() != nullptr ? allocator().stats() : Stats();
    ledger_.with_statistics([&](Statistics& statistics) {
      statistics.reset(&Stat::reset_accumulated);
      caching::DeviceStats& figures = statistics.figures;
      figures.num_ooms = figures.num_device_alloc = figures.num_device_free = 0;
      // The allocator's own counts go on, and read_statistics adds them to these.
      figures.num_alloc_retries = -as_signed(own.recoveries);
      figures.num_sync_all_streams = -as_signed(own.waits);
    });
  }

 private:
  // At least 1, since a limit of 0 would lift it.
  static std::size_t part_of(std::size_t total, double fraction) {
    return std::max<std::size_t>(static_cast<std::size_t>(fraction * static_cast<double>(total)), 1);
  }

  // The environment's fraction is read as late as can be, since a program may set it until CUDA has started.
  double fraction() const {
    return fraction_ != kUnread ? fraction_.load() : caching::CUDAAllocatorConfig::per_process_memory_fraction();
  }

  void limit_to(Allocator& allocator, double fraction) {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction, ". Please set within [0, 1].");
    allocator.set_limit(fraction == 1 ? 0 : part_of(allocator.memory_info().device_total, fraction));
    fraction_ = fraction;
  }

  void open() {
    Allocator& made = warmalloc::allocator(index_);
    fraction_ = fraction();
    if (fraction_ < 1) limit_to(made, fraction_);
    made.set_notes_callback([this] { return take_notes(ledger_); });
    made.add_observer([this](const MemoryEvent& event) { ledger_.observe(event); });
    allocator_.store(&made, std::memory_order_release);
  }

  static constexpr double kUnread = -1;

  const c10::DeviceIndex index_;
  Ledger ledger_;
  std::once_flag opened_;
  std::atomic<Allocator*> allocator_ = nullptr;
  std::atomic<double> fraction_ = kUnread;
  std::once_flag stream_made_;
  cudaStream_t stream_for_peers_ = nullptr;
};

}  // namespace warmalloc::pytorch
