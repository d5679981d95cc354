// An allocator on a simulated device whose streams lag, for tests that must also leave the device clean.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "warmalloc/allocator.h"
#include "warmalloc/simulated_device.h"

namespace warmalloc {

inline std::ostream& operator<<(std::ostream& out, Strategy strategy) { return out << to_string(strategy); }

namespace safety {

inline constexpr std::size_t kMiB = std::size_t{1} << 20U;
inline constexpr std::size_t kGiB = std::size_t{1} << 30U;
// Mapped after a block that ends where a page does, for kernels that read past their operand.
inline constexpr std::size_t kTailPage = 2 * kMiB;

using Call = SimulatedDevice::Call;
using Cause = OutOfMemory::Cause;

class Rig : public testing::Test {
 protected:
  void make_device(std::size_t capacity) {
    stop();
    config.capacity = capacity;
    device = std::make_shared<SimulatedDevice>(config);
  }

  void start(std::size_t capacity = 80 * kGiB) {
    make_device(capacity);
    allocator.emplace(device, options);
  }

  void stop() {
    if (!device) return;
    device->set_hook(nullptr);
    allocator.reset();
    EXPECT_THAT(device->violations(), testing::IsEmpty());
    const SimulatedDevice::Usage usage = device->usage();
    EXPECT_THAT((std::vector{usage.bytes, usage.host_bytes, usage.address_bytes, usage.fences, usage.pools}),
                testing::Each(0U));
  }

  void TearDown() override { stop(); }

  // Allocates, checks that the block is safe to use on `stream`, and starts to use it.
  void* use(std::size_t bytes, Stream stream = nullptr) {
    void* block = allocator->allocate(bytes, stream);
    EXPECT_TRUE(device->is_backed(block, bytes));
    EXPECT_FALSE(device->is_busy_elsewhere(block, bytes, stream));
    device->launch(stream, block, bytes);
    return block;
  }

  std::vector<void*> use_many(std::size_t count, std::size_t bytes, Stream stream = nullptr) {
    std::vector<void*> blocks(count);
    for (void*& block : blocks) block = use(bytes, stream);
    return blocks;
  }

  void also_use_on(Stream stream, void* block, std::size_t bytes) {
    device->launch(stream, block, bytes);
    allocator->record_stream(block, stream);
  }

  void release(void* block) { EXPECT_TRUE(allocator->deallocate(block)); }
  void release(const std::vector<void*>& blocks) {
    for (void* block : blocks) release(block);
  }

  // Why a request is refused, or nothing if it is served.
  std::optional<Cause> refusal_of(std::size_t bytes, Stream stream = nullptr) {
    try {
      release(allocator->allocate(bytes, stream));
      return std::nullopt;
    } catch (const OutOfMemory& error) {
      return error.details().cause;
    }
  }

  Stats stats() const { return allocator->stats(); }
  std::size_t held() const { return device->usage().bytes; }
  bool is_planned() const { return options.strategy == Strategy::planned; }

  SimulatedDevice::Config config{.lagging = true};
  Options options;
  std::shared_ptr<SimulatedDevice> device;
  std::optional<Allocator> allocator;
};

class RigForEachStrategy : public Rig, public testing::WithParamInterface<Strategy> {
 protected:
  RigForEachStrategy() { options.strategy = GetParam(); }
};

#define WARMALLOC_FOR_EACH_STRATEGY(suite)                                                                     \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                                            \
                           testing::Values(Strategy::planned, Strategy::auto_growth, Strategy::auto_growth_v2, \
                                           Strategy::cuda_malloc_async),                                       \
                           testing::PrintToStringParamName())

}  // namespace safety
}  // namespace warmalloc
