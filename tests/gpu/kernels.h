// Launchers for the kernels with which the GPU tests write, read and stall.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace warmalloc::device_test {

cudaError_t launch_spin(std::uint64_t nanoseconds, cudaStream_t stream);
cudaError_t launch_fill(void* to, std::uint8_t value, std::size_t bytes, cudaStream_t stream);
cudaError_t launch_copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream);

}  // namespace warmalloc::device_test
