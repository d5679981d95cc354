// The self-test's checks with kernels in place of copies, and the proof that those checks can fail.
#include <algorithm>
#include <string_view>

#include "checks.h"
#include "device/cuda/cuda_device.h"
#include "device/standin.h"
#include "device/support.h"
#include "kernels.h"
#include "runtime.h"

namespace warmalloc::device_test {
namespace {

using selftest::Check;
using selftest::Outcome;

#ifdef WARMALLOC_HAS_KERNELS

class Kernels : public selftest::Workload {
 public:
  void stall(cudaStream_t stream) const override {
    selftest::require(launch_spin(std::chrono::nanoseconds(kStall).count(), stream), "launch a kernel");
  }
  void fill(void* to, std::uint8_t value, std::size_t bytes, cudaStream_t stream) const override {
    selftest::require(launch_fill(to, value, bytes, stream), "launch a kernel");
  }
  void copy(void* to, const void* from, std::size_t bytes, cudaStream_t stream) const override {
    selftest::require(launch_copy(to, from, bytes, stream), "launch a kernel");
  }
};

class StreamOrder : public testing::TestWithParam<Strategy> {};

TEST_P(StreamOrder, KernelsSeeTheirOwnData) {
  if (const auto reason = missing_gpu()) GTEST_SKIP() << *reason;
  const std::shared_ptr<Device> device = open_cuda_device(0);
  if (const char* missing = selftest::what_is_missing(device->info(), GetParam())) GTEST_SKIP() << missing;
  for (const Check& check : selftest::all_checks()) {
    if (!check.applies_to(GetParam())) continue;
    const Outcome outcome = run_check(check, device, GetParam(), Kernels{});
    EXPECT_NE(outcome.verdict, Outcome::Verdict::fail) << check.name << ": " << outcome.reason;
  }
}

INSTANTIATE_TEST_SUITE_P(Gpu, StreamOrder, testing::ValuesIn(selftest::kStrategies),
                         [](const auto& instance) { return to_string(instance.param); });

#else

TEST(StreamOrder, KernelsSeeTheirOwnData) { GTEST_SKIP() << "this test was built without nvcc"; }

#endif

// Claims that every fence has completed.
class HastyDevice : public internal::cuda::CudaDevice {
 public:
  HastyDevice() : CudaDevice(0) {}
  DeviceStatus query_fence(Fence) noexcept override { return {}; }
  DeviceStatus wait_fence(Fence, std::chrono::milliseconds) noexcept override { return {}; }
};

// Lets a stream go on that should have waited.
class ImpatientDevice : public internal::cuda::CudaDevice {
 public:
  ImpatientDevice() : CudaDevice(0) {}
  DeviceStatus stream_wait_fence(Stream, Fence) noexcept override { return {}; }
};

// Takes every stream with a given handle for the same one.
class ForgetfulDevice : public internal::cuda::CudaDevice {
 public:
  ForgetfulDevice() : CudaDevice(0) {}
  DeviceStatus inspect_stream(Stream, StreamInfo& info) noexcept override {
    info = {.id = 1};
    return {};
  }
};

// Fences the calling thread's default stream, whichever thread's was meant.
class SelfishDevice : public internal::cuda::CudaDevice {
 public:
  SelfishDevice() : CudaDevice(0) {}
  DeviceStatus record_fence(Fence fence, Stream stream, std::uint64_t) noexcept override {
    return CudaDevice::record_fence(fence, stream, Maker{*this}.inspect(stream).id);
  }
};

// Not for a GPU, where the first fault would end the context.
class BrokenFences : public testing::Test {
 protected:
  void SetUp() override {
    if (!standin_.present()) GTEST_SKIP() << "this test needs tests/standin/run";
  }

  template <class Broken>
  bool is_caught_by(std::string_view name, Strategy strategy) {
    const auto checks = selftest::all_checks();
    const auto check = std::find_if(checks.begin(), checks.end(), [&](const Check& one) { return one.name == name; });
    if (check == checks.end()) return false;
    const bool passes_intact = run_check(*check, open_cuda_device(0), strategy, {}).verdict == Outcome::Verdict::pass;
    const Outcome outcome = run_check(*check, std::make_shared<Broken>(), strategy, {});
    forget_fault();
    return passes_intact && outcome.verdict == Outcome::Verdict::fail;
  }

  void forget_fault() {
    standin_.set_lag(kLagMs);  // Also runs what the check left queued, which may fault.
    standin_.take_fault();
  }

 private:
  // Longer than a check takes to reach its race, and short enough for the allocator's timed waits to end.
  static constexpr int kLagMs = 200;

  Standin standin_;
};

TEST_F(BrokenFences, EarlyReuseOfASharedBlockIsCaught) {
  for (const Strategy strategy : selftest::kStrategies) {
    EXPECT_TRUE(is_caught_by<HastyDevice>("a block used by two streams", strategy)) << to_string(strategy);
  }
}

// Only where there are pages: cudaFree waits for the device by itself.
TEST_F(BrokenFences, EarlyUnmappingIsCaught) {
  for (const char* name : {"reuse on another stream", "empty_cache under load", "page moves"}) {
    EXPECT_TRUE(is_caught_by<HastyDevice>(name, Strategy::planned)) << name;
  }
}

TEST_F(BrokenFences, AFaultIsNotBlamedOnTheNextCheck) {
  const auto checks = selftest::all_checks();
  const Check& faulty = *std::ranges::find(checks, std::string_view("page moves"), &Check::name);
  const std::shared_ptr<Device> device = open_cuda_device(0);
  EXPECT_EQ(run_check(faulty, std::make_shared<HastyDevice>(), Strategy::planned, {}).verdict, Outcome::Verdict::fail);
  EXPECT_EQ(run_check(checks.front(), device, Strategy::planned, {}).reason, selftest::kContextIsLost);
  forget_fault();
}

TEST_F(BrokenFences, AMissingWaitBetweenStreamsIsCaught) {
  EXPECT_TRUE(is_caught_by<ImpatientDevice>("one stream waits for another", Strategy::planned));
}

TEST_F(BrokenFences, TrustInAHandleIsCaught) {
  EXPECT_TRUE(is_caught_by<ForgetfulDevice>("a destroyed stream", Strategy::auto_growth));
  EXPECT_TRUE(is_caught_by<SelfishDevice>("another thread's default stream", Strategy::planned));
}

}  // namespace
}  // namespace warmalloc::device_test
