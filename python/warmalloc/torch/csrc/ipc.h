// Sending a tensor to another process.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "blocks.h"
#include "pools.h"
#include "versions.h"

namespace warmalloc::pytorch {

// A handle in PyTorch's own format, so that the receiver needs no warmalloc.
inline caching::ShareableHandle share_segment(const SegmentPool& pool, void* pointer, c10::DeviceIndex device) {
  constexpr char kFormatVersion = 2;  // Every supported release reads it.
  constexpr char kFromCudaMalloc = 'c';
  const std::uintptr_t base = pool.segment_of(pointer).address;
  const c10::cuda::CUDAGuard on_device(device);
  cudaIpcMemHandle_t handle{};
  C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, reinterpret_cast<void*>(base)));
  return {static_cast<std::ptrdiff_t>(reinterpret_cast<std::uintptr_t>(pointer) - base),
          std::string{kFormatVersion, kFromCudaMalloc}.append(handle.reserved, sizeof handle.reserved)};
}

// CUDA exports only what came from cudaMalloc, and a pool's segments did.
inline caching::ShareableHandle share(void* pointer, const Block& block) {
  const SegmentPool* const pool = as_segments(block.pool);
  TORCH_CHECK(pool != nullptr || block.pool == nullptr,
              "warmalloc cannot share a tensor of a graph's pool with another process, because the pool is on mapped "
              "memory. Set FLAGS_warmalloc_graph_pools=chunks, or send a copy.");
  TORCH_CHECK(pool != nullptr,
              "warmalloc cannot share this CUDA tensor with another process, because it may move or reuse the "
              "memory around it. Create the tensor under `with torch.cuda.use_mem_pool(torch.cuda.MemPool()):`, "
              "or send `tensor.cpu()`.");
  return share_segment(*pool, pointer, block.device);
}

}  // namespace warmalloc::pytorch
