#include "workload.h"

#include <thread>

#include "runtime.h"

namespace warmalloc::selftest {

void Workload::stall(cudaStream_t stream) const {
  const cudaHostFn_t sleep = [](void*) { std::this_thread::sleep_for(kStall); };
  require(cudaLaunchHostFunc(stream, sleep, nullptr), "stall a stream");
}

void Workload::fill(void* to, std::uint8_t value, std::size_t bytes, cudaStream_t stream) const {
  require(cudaMemsetAsync(to, value, bytes, stream), "fill a block");
}

void Workload::copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream) const {
  require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy a block");
}

}  // namespace warmalloc::selftest
