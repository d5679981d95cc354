// What the checks have the GPU do.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace warmalloc::selftest {

// Each method queues work and returns. This class uses the runtime's own copies, so it needs no kernel for the GPU at
// hand.
class Workload {
 public:
  // Long enough for the host to free, allocate and overwrite before the stalled work gets its turn.
  static constexpr std::chrono::milliseconds kStall{50};

  virtual ~Workload() = default;

  virtual void stall(cudaStream_t stream) const;
  virtual void fill(void* to, std::uint8_t value, std::size_t bytes, cudaStream_t stream) const;
  // Either side may be pinned host memory.
  virtual void copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream) const;
};

}  // namespace warmalloc::selftest
