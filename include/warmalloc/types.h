// Vocabulary shared by the other headers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "warmalloc/export.h"

namespace warmalloc {

// A cudaStream_t converts to this. Null is the legacy default stream: code compiled with
// `--default-stream per-thread` must pass cudaStreamPerThread instead.
using Stream = void*;

// A private pool. `none` stands for the memory that all streams draw on.
enum class PoolId : std::uint64_t { none = 0 };

enum class PoolKind {
  chunks,  // Plain chunks from the driver, which CUDA IPC and NCCL's registration accept.
  graph,   // Mapped memory that grows in place, so that graphs of several sizes fit in the room of the largest.
};

enum class Strategy { planned, auto_growth, auto_growth_v2, cuda_malloc_async };

// The name as FLAGS_warmalloc_strategy spells it.
WARMALLOC_API const char* to_string(Strategy strategy) noexcept;

}  // namespace warmalloc
