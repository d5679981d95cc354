// Sending a tensor to another process.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <warmalloc/process.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "alloc_conf.h"
#include "gpu.h"
#include "versions.h"

namespace warmalloc::pytorch {

// A handle in PyTorch's own format, so that the receiver needs no warmalloc.
inline caching::ShareableHandle share_chunk(std::uintptr_t base, void* pointer, c10::DeviceIndex device) {
  constexpr char kFormatVersion = 2;  // Every supported release reads it.
  constexpr char kFromCudaMalloc = 'c';
  const c10::cuda::CUDAGuard on_device(device);
  cudaIpcMemHandle_t handle{};
  C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, reinterpret_cast<void*>(base)));
  return {static_cast<std::ptrdiff_t>(reinterpret_cast<std::uintptr_t>(pointer) - base),
          std::string{kFormatVersion, kFromCudaMalloc}.append(handle.reserved, sizeof handle.reserved)};
}

// PyTorch's handles begin with the version of their format. Its own allocator takes this letter for a version that it
// is too old for, and says so. warmalloc/torch/_sharing.py looks for it too.
inline constexpr std::string_view kOurFormat = "warmalloc:";

// `owner` is null for memory that another library has from the allocator, and has lent to PyTorch.
inline caching::ShareableHandle send(void* pointer, Gpu* owner) {
  if (owner != nullptr) owner->ledger().note_sent(pointer);
  // A chunk in a pool, or beside mapped memory, is there because the program wanted memory that CUDA IPC accepts.
  if (owner != nullptr &&
      (AllocConf::is_announced() || owner->ledger().find(pointer).value_or(Block()).pool != PoolId::none)) {
    const std::optional<Chunk> chunk = owner->ledger().chunk_at(reinterpret_cast<std::uintptr_t>(pointer));
    if (chunk) return share_chunk(chunk->address, pointer, owner->index());
  }
  const SharedHandle handle = warmalloc::share(pointer);
  return {0, std::string(kOurFormat).append(handle.bytes.begin(), handle.bytes.end())};
}

inline bool is_ours(const std::string& handle) { return handle.compare(0, kOurFormat.size(), kOurFormat) == 0; }

inline std::shared_ptr<void> receive(Allocator& allocator, const std::string& text) {
  SharedHandle handle;
  TORCH_CHECK(text.size() == kOurFormat.size() + handle.bytes.size(), "The handle of this CUDA tensor is damaged.");
  std::memcpy(handle.bytes.data(), &text[kOurFormat.size()], handle.bytes.size());
  return {allocator.open_shared(handle).pointer, [&allocator](void* pointer) { allocator.close_shared(pointer); }};
}

}  // namespace warmalloc::pytorch
