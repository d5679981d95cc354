// Fails the nth driver call, for every n, while the model checks each operation.
#include <array>
#include <cstdlib>

#include "model/model.h"
#include "safety/rig.h"

namespace warmalloc::safety {
namespace {

using model::Address;
using model::Model;
using Code = DeviceStatus::Code;
using Failure = SimulatedDevice::Failure;

// One job that passes through everything that calls the driver. It goes on whatever is refused.
class Job {
 public:
  explicit Job(Model& model) : model_(model) {}

  void run() {
    freeze();
    grow_and_move_pages();
    share_between_streams();
    capture();
    trim();
  }

 private:
  void free(Address address) {
    if (address != 0) model_.deallocate(address);
  }

  void grow_and_move_pages() {
    std::array<Address, 4> blocks{};
    for (Address& block : blocks) block = model_.allocate(6 * kMiB, 0);
    model_.allocate(1000, 0);
    free(blocks[0]);
    free(blocks[2]);
    free(model_.allocate(12 * kMiB, 0));
    free(blocks[1]);
    model_.enable_peer();
  }

  void share_between_streams() {
    model_.declare_permanent(1);
    const Address shared = model_.allocate(5 * kMiB, 1);
    const Address outliving = model_.allocate(3 * kMiB, 2);
    if (shared != 0) model_.record_stream(shared, 2);
    free(shared);
    model_.replace_stream(2, true);
    free(outliving);
    free(model_.allocate(32 * kMiB, 3));
  }

  void freeze() {
    for (int round = 0; round < 26; ++round) {
      if (round == 2) model_.set_warmup(false);
      const Address first = model_.allocate(3 * kMiB, 0);
      const Address second = model_.allocate(2 * kMiB, 0);
      free(first);
      const Address third = model_.allocate(5 * kMiB, 0);
      free(second);
      free(third);
    }
  }

  void capture() {
    model_.empty_cache(40 * kMiB);
    model_.begin_capture(model::StreamSet().set(3), PoolKind::graph, false);
    free(model_.allocate(2 * kMiB, 3));
    model_.end_capture();
    model_.release_oldest_pool();
  }

  void trim() {
    model_.reserve(24 * kMiB);
    model_.empty_cache(0);
    free(model_.allocate(3 * kMiB, 0));
    model_.reserve(0);
    model_.empty_cache(0);
  }

  Model& model_;
};

class DriverFailure : public RigForEachStrategy {
 protected:
  model::Setup setup() {
    options.log_level = LogLevel::off;
    config.capacity = 48 * kMiB;
    config.pool_granularity = 2 * kMiB;
    return {config, options, {}};
  }

  // Ends with the first n that lies beyond the last call of the teardown.
  void sweep(Failure failure, bool recovers_before_teardown) {
    model::Coverage coverage;
    for (failure.nth = 1;; ++failure.nth) {
      const char* shown = std::getenv("WARMALLOC_SHOW_FAILED_CALL");
      Model model(setup(), coverage, shown != nullptr && shown == std::to_string(failure.nth) ? stderr : nullptr);
      model.inject(failure);
      Job(model).run();
      if (recovers_before_teardown && model.device().injected_failures() > 0) {
        model.clear_failures();
        // A free whose fence was lost gets one when its stream is next named.
        for (std::size_t stream = 1; stream < model::kStreams; ++stream) model.replace_stream(stream, true);
        EXPECT_NE(model.allocate(8 * kMiB, 0), 0U) << "the allocator did not recover from call " << failure.nth;
      }
      model.close(false);
      ASSERT_EQ(model.failure(), "") << "See it with WARMALLOC_SHOW_FAILED_CALL=" << failure.nth;
      if (model.device().injected_failures() == 0) break;
    }
    EXPECT_GT(failure.nth, 50U);
    EXPECT_GT(coverage.device_errors + coverage.out_of_memory_errors, 0U);
  }
};
WARMALLOC_FOR_EACH_STRATEGY(DriverFailure);

TEST_P(DriverFailure, TheSweptJobMeetsNoErrorOfItsOwnAndReachesEveryStage) {
  model::Coverage coverage;
  Model model(setup(), coverage, nullptr);
  Job(model).run();
  model.close(false);
  EXPECT_EQ(model.failure(), "");
  EXPECT_EQ(coverage.device_errors + coverage.out_of_memory_errors, 0U);
  EXPECT_GT(coverage.waits, 0U);
  if (!is_planned()) return;
  EXPECT_GT(coverage.pages_moved, 0U);
  EXPECT_GT(coverage.planned_requests, 0U);
}

TEST_P(DriverFailure, AnyOneCallMayFail) { sweep({}, true); }

TEST_P(DriverFailure, AnyOneCallMayRunOutOfMemory) { sweep({.code = Code::out_of_memory}, true); }

TEST_P(DriverFailure, TheRollbackMayFailToo) {
  sweep({.times = 2}, true);
  sweep({.times = 3}, true);
}

TEST_P(DriverFailure, NothingIsLostWhileEveryCallFails) { sweep({.times = Failure::kSticky}, true); }

TEST_P(DriverFailure, AnErrorMayStickThroughTheTeardown) { sweep({.times = Failure::kSticky}, false); }

TEST_P(DriverFailure, GrowthThatFailsMidwayCanBeCaughtAndTriedAgain) {
  options.log_level = LogLevel::off;
  std::size_t errors = 0;
  for (std::uint64_t nth = 1; !HasFailure(); ++nth) {
    SCOPED_TRACE(nth);
    start();
    device->inject({.nth = nth});
    void* block = nullptr;
    try {
      block = allocator->allocate(200 * kMiB);
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::device_failure);
      ++errors;
    }
    if (device->injected_failures() == 0) break;
    EXPECT_EQ(stats().allocated, block != nullptr ? 200 * kMiB : 0);
    EXPECT_EQ(stats().reserved, held());
    release(use(200 * kMiB));
  }
  device->clear_failures();
  EXPECT_GT(errors, 0U);
}

TEST_P(DriverFailure, AStartThatFailsHoldsNothing) {
  options.log_level = LogLevel::off;
  options.initial_reserve = 64 * kMiB;
  std::size_t errors = 0;
  for (std::uint64_t nth = 1; !HasFailure(); ++nth) {
    SCOPED_TRACE(nth);
    make_device(kGiB);
    device->inject({.nth = nth});
    try {
      allocator.emplace(device, options);
      EXPECT_EQ(held(), 64 * kMiB);
    } catch (const Error&) {
      EXPECT_EQ(held(), 0U);
      ++errors;
    }
    device->clear_failures();
    if (device->injected_failures() == 0) break;
  }
  EXPECT_GT(errors, 0U);
}

}  // namespace
}  // namespace warmalloc::safety
