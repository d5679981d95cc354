// Makes CUDA calls on one GPU, and leaves the calling thread as it was.
#pragma once

#include <optional>

#include "device/cuda/driver.h"

namespace warmalloc::internal::cuda {

// A GPU's primary context. It is switched through the driver: cudaSetDevice, asked to restore device 0 on a thread
// that had none, would create a context there.
class Context {
 public:
  // The context is never released, just as the runtime keeps it until exit.
  DeviceStatus open(const Driver& driver, int ordinal) noexcept {
    get_current_ = driver.get_context;
    set_current_ = driver.set_context;
    CUdevice device = 0;
    const DeviceStatus status = to_status(driver.get_device(&device, ordinal));
    return status.ok() ? to_status(driver.retain_primary_context(&context_, device)) : status;
  }

  // The context that `stream` belongs to. Empty if that is this one, or cannot be told.
  std::optional<Context> other_owner(const Driver& driver, cudaStream_t stream) const noexcept {
    Context owner = *this;
    void* green_context = nullptr;
    if (driver.get_stream_context(stream, &owner.context_, &green_context) != CUDA_SUCCESS) return std::nullopt;
    return owner.context_ == context_ ? std::nullopt : std::optional(owner);
  }

  // `body` returns a CUresult, a cudaError_t or a DeviceStatus.
  template <class Body>
  DeviceStatus run(const Body& body) const noexcept {
    CUcontext previous = nullptr;
    if (const CUresult result = get_current_(&previous); result != CUDA_SUCCESS) return to_status(result);
    if (previous == context_) return to_status(body());
    if (const CUresult result = set_current_(context_); result != CUDA_SUCCESS) return to_status(result);
    const DeviceStatus status = to_status(body());
    set_current_(previous);
    return status;
  }

  // For calls that would otherwise break a graph capture, even one on another thread.
  template <class Body>
  DeviceStatus run_relaxed(const Body& body) const noexcept {
    return run([&] {
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      DeviceStatus status = to_status(cudaThreadExchangeStreamCaptureMode(&mode));
      if (!status.ok()) return status;
      status = to_status(body());
      if (status.code != DeviceStatus::Code::shut_down) cudaThreadExchangeStreamCaptureMode(&mode);
      return status;
    });
  }

 private:
  decltype(Driver::get_context) get_current_ = nullptr;
  decltype(Driver::set_context) set_current_ = nullptr;
  CUcontext context_ = nullptr;
};

}  // namespace warmalloc::internal::cuda
