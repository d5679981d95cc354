#include "kernels.h"

namespace warmalloc::device_test {
namespace {

constexpr unsigned kBlocks = 256;
constexpr unsigned kThreads = 256;

__device__ std::uint64_t now() {
  std::uint64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

__global__ void spin(std::uint64_t nanoseconds) {
  const std::uint64_t start = now();
  while (now() - start < nanoseconds) {
  }
}

__global__ void fill(std::uint8_t* to, std::uint8_t value, std::size_t bytes) {
  for (std::size_t i = blockIdx.x * kThreads + threadIdx.x; i < bytes; i += kBlocks * kThreads) to[i] = value;
}

__global__ void copy(std::uint8_t* to, const std::uint8_t* from, std::size_t bytes) {
  for (std::size_t i = blockIdx.x * kThreads + threadIdx.x; i < bytes; i += kBlocks * kThreads) to[i] = from[i];
}

}  // namespace

cudaError_t launch_spin(std::uint64_t nanoseconds, cudaStream_t stream) {
  spin<<<1, 1, 0, stream>>>(nanoseconds);
  return cudaGetLastError();
}

cudaError_t launch_fill(void* to, std::uint8_t value, std::size_t bytes, cudaStream_t stream) {
  fill<<<kBlocks, kThreads, 0, stream>>>(static_cast<std::uint8_t*>(to), value, bytes);
  return cudaGetLastError();
}

cudaError_t launch_copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream) {
  copy<<<kBlocks, kThreads, 0, stream>>>(static_cast<std::uint8_t*>(to), static_cast<const std::uint8_t*>(from), bytes);
  return cudaGetLastError();
}

}  // namespace warmalloc::device_test
