#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/system/cuda/execution_policy.h>

#include <cstdint>
#include <new>
#include <utility>

#include "simulated_gpu.h"
#include "warmalloc/adapters/thrust.h"

namespace warmalloc {
namespace {

using Vector = thrust::device_vector<int, ThrustAllocator<int>>;
using ThrustOnSimulator = SimulatedGpu;

TEST(Thrust, VectorsDrawOnTheProcessWideAllocator) {
  {
    Vector values(1024);
    EXPECT_TRUE(allocator().owns(values.data().get()));
    EXPECT_EQ(allocated(), 4096U);
    const Vector moved = std::move(values);
    EXPECT_EQ(allocated(), 4096U);
  }
  EXPECT_EQ(allocated(), 0U);
}

TEST(Thrust, AlgorithmsTakeTemporaryStorageOnTheirStream) {
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  const Vector values(1024);
  const Stats before = stats();

  thrust::reduce(thrust::cuda::par(ThrustAllocator<char>(stream)).on(stream), values.begin(), values.end());

  EXPECT_GT(stats().allocations, before.allocations);
  EXPECT_EQ(allocated(), before.allocated);
  bool stream_has_memory = false;
  for (const ChunkInfo& chunk : allocator().chunks()) stream_has_memory |= chunk.stream == stream;
  EXPECT_TRUE(stream_has_memory);
  EXPECT_EQ(cudaStreamDestroy(stream), cudaSuccess);
}

TEST_F(ThrustOnSimulator, ABlockIsNotRecycledWhileAnotherStreamReadsIt) {
  ThrustAllocator<char> adapter(pool);
  cudaStream_t reader = create_stream();
  const auto block = adapter.allocate(64 * kMiB);
  device->launch(reader, block.get(), 64 * kMiB);
  adapter.record_stream(block, reader);
  adapter.deallocate(block, 64 * kMiB);

  expect_reuse_only_after(reader, block.get(), 64 * kMiB);
}

TEST_F(ThrustOnSimulator, FailuresAreBadAllocs) {
  ThrustAllocator<int> adapter(pool);
  EXPECT_THROW(adapter.allocate(1024 * kMiB), OutOfMemory);
  EXPECT_THROW(adapter.allocate(SIZE_MAX / sizeof(int) + 2), std::bad_array_new_length);
}

TEST_F(ThrustOnSimulator, AdaptersAreEqualOnOneAllocatorAndStream) {
  const ThrustAllocator<int> adapter(pool);
  EXPECT_TRUE(ThrustAllocator<char>(adapter) == adapter);
  EXPECT_TRUE(ThrustAllocator<int>(pool, cudaStreamLegacy) == adapter);
  EXPECT_TRUE(ThrustAllocator<int>(pool, create_stream()) != adapter);
  EXPECT_TRUE(ThrustAllocator<int>() != adapter);
}

}  // namespace
}  // namespace warmalloc
