// An allocator on a device whose streams lag, which the adapters' tests share.
#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "warmalloc/simulated_device.h"
#include "warmalloc/warmalloc.h"

namespace warmalloc {

constexpr std::size_t kMiB = std::size_t{1} << 20U;

class SimulatedGpu : public testing::Test {
 public:
  void TearDown() override {
    EXPECT_EQ(pool.stats().allocated, 0U);
    EXPECT_EQ(device->violations(), std::vector<std::string>());
  }

  cudaStream_t create_stream() const { return static_cast<cudaStream_t>(device->create_stream()); }

  // The block was freed while `reader` still had work on it.
  void expect_reuse_only_after(cudaStream_t reader, void* block, std::size_t bytes) {
    Buffer next(pool, bytes);
    EXPECT_TRUE(device->is_busy(block, bytes));
    EXPECT_FALSE(device->is_busy(next.data(), bytes));
    EXPECT_EQ(pool.stats().pending, bytes);

    device->finish(reader);
    EXPECT_EQ(Buffer(pool, bytes).data(), block);
  }

  static std::shared_ptr<SimulatedDevice> make_device() {
    SimulatedDevice::Config config;
    config.capacity = 1024 * kMiB;
    config.lagging = true;
    return std::make_shared<SimulatedDevice>(config);
  }

  std::shared_ptr<SimulatedDevice> device = make_device();
  Allocator pool{device};
};

}  // namespace warmalloc
