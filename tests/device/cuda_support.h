// Fixtures for tests of the CUDA device.
#pragma once

#include <cuda_runtime_api.h>

#include "device/standin.h"
#include "device/support.h"

namespace warmalloc::device_test {

inline constexpr std::size_t kPage = 2 * kMiB;

inline void succeeds(cudaError_t error) { EXPECT_EQ(error, cudaSuccess) << cudaGetErrorString(error); }
inline cudaStream_t as_cuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

class CudaOnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = missing_gpu()) GTEST_SKIP() << *reason;
    device = open_cuda_device(0);
  }

  Maker make() { return {*device}; }

  std::shared_ptr<Device> device;
};

class CudaOnStandin : public CudaOnGpu {
 protected:
  void SetUp() override {
    if (!standin.present()) GTEST_SKIP() << "this test needs tests/standin/run";
    ASSERT_GE(cuda_device_count(), 2) << "set NULLGPU_DEVICES=2";
    CudaOnGpu::SetUp();
  }

  void TearDown() override {
    if (!standin.present()) return;
    standin.fail(nullptr, 0, 0, 0);
    standin.set_lag(0);
    EXPECT_EQ(standin.take_fault(), 0);
    succeeds(cudaGetLastError());
  }

  Standin standin;
};

}  // namespace warmalloc::device_test
