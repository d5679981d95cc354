// Real streams for code that includes no CUDA header.
#pragma once

#include <memory>

namespace warmalloc::internal {

// Owns a non-blocking stream; get() is its handle. Throws Error.
std::shared_ptr<void> create_cuda_stream(int ordinal);

}  // namespace warmalloc::internal
