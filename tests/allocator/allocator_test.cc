// The public class, and where the auto-growth strategies put blocks.
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <string>
#include <utility>

#include "safety/rig.h"
#include "warmalloc/buffer.h"

namespace warmalloc::safety {
namespace {

using testing::AllOf;
using testing::HasSubstr;

std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

ErrorCode error_of(const std::function<void()>& call) {
  try {
    call();
    return ErrorCode::ok;
  } catch (const Error& error) {
    return error.code();
  }
}

class AnyStrategy : public RigForEachStrategy {};
WARMALLOC_FOR_EACH_STRATEGY(AnyStrategy);

TEST_P(AnyStrategy, CountsRequestedAndRoundedBytesAndTheirPeaks) {
  start();
  void* first = use(1);
  release(use(1000));
  EXPECT_EQ(stats().requested, 1U);
  EXPECT_EQ(stats().allocated, 256U);
  EXPECT_EQ(stats().max_requested, 1001U);
  EXPECT_EQ(stats().max_allocated, 1280U);
  EXPECT_EQ(stats().reserved, held());
  allocator->reset_peak_stats();
  EXPECT_EQ(stats().max_allocated, 256U);
  release(first);
  EXPECT_EQ(stats().allocations, 2U);
  EXPECT_EQ(stats().frees, 2U);
}

TEST_P(AnyStrategy, KeepsThePeaksOfWarmupAndOfTheTimeSinceApart) {
  start();
  release(use(480 * kMiB));
  allocator->empty_cache();
  allocator->set_warmup(false);
  release(use(160 * kMiB));
  EXPECT_EQ(stats().max_allocated_in_warmup, 480 * kMiB);
  EXPECT_EQ(stats().max_allocated_after_warmup, 160 * kMiB);
  EXPECT_EQ(stats().max_reserved_in_warmup, 480 * kMiB);
  EXPECT_EQ(stats().max_reserved_after_warmup, 160 * kMiB);
  EXPECT_EQ(stats().max_reserved, 480 * kMiB);
}

TEST_P(AnyStrategy, ServesZeroBytesAsNull) {
  start();
  EXPECT_EQ(allocator->allocate(0), nullptr);
  EXPECT_TRUE(allocator->deallocate(nullptr));
  EXPECT_EQ(device->calls(), 0U);
}

TEST_P(AnyStrategy, ReportsDoubleFreesAndForeignPointers) {
  start();
  void* kept = use(kMiB);
  void* freed = use(kMiB);
  release(freed);
  testing::internal::CaptureStderr();
  EXPECT_FALSE(allocator->deallocate(freed));
  EXPECT_FALSE(allocator->deallocate(static_cast<char*>(kept) + 256));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("cannot free"));
  EXPECT_EQ(error_of([&] { allocator->record_stream(freed, nullptr); }), ErrorCode::invalid_pointer);
  EXPECT_TRUE(allocator->owns(kept));
  EXPECT_EQ(stats().allocated, kMiB);
}

TEST_P(AnyStrategy, RefusesSizesThatWouldOverflow) {
  start();
  for (const std::size_t bytes : {SIZE_MAX, SIZE_MAX - 255, SIZE_MAX / 2, std::size_t{1} << 56U}) {
    EXPECT_EQ(refusal_of(bytes), Cause::device);
    EXPECT_EQ(allocator->try_allocate(bytes), nullptr);
  }
  EXPECT_EQ(refusal_of(1), std::nullopt);
}

TEST_P(AnyStrategy, ExplainsRunningOutOfMemory) {
  options.memory_limit = kGiB;
  start();
  use(768 * kMiB);
  EXPECT_THAT([&] { use(512 * kMiB); },
              testing::ThrowsMessage<std::bad_alloc>(
                  AllOf(HasSubstr("requested 512.00 MiB"), HasSubstr("768.00 MiB allocated"), HasSubstr("reserved"),
                        HasSubstr("largest free block"), HasSubstr("limit of 1.00 GiB"), HasSubstr("Try "))));
}

TEST_P(AnyStrategy, RefusesACaptureThatItWasNotToldOf) {
  start();
  Stream stream = device->create_stream();
  device->begin_capture(stream);
  EXPECT_EQ(error_of([&] { use(kMiB, stream); }), ErrorCode::unsupported);
  device->end_capture(stream);
}

TEST_P(AnyStrategy, ABlockThatIsHandedOverOutlivesItsStream) {
  start();
  Stream own = device->create_stream();
  Stream heir = device->create_stream();
  void* freed = use(160 * kMiB, own);
  void* kept = use(160 * kMiB, own);
  device->finish(own);
  device->destroy_stream(own);
  device->launch(heir, freed, 160 * kMiB);
  allocator->hand_over(freed, heir);
  allocator->hand_over(kept, heir);
  release(freed);
  EXPECT_EQ(stats().pending, 160 * kMiB);
  allocator->empty_cache();
  EXPECT_EQ(stats().reserved, 160 * kMiB);
}

TEST_P(AnyStrategy, AnswersARequestThoughOthersKeepFreeingWhileItWaits) {
  start(8 * kGiB);
  use(2 * kGiB);
  Stream side = device->create_stream();
  int churns = 0;
  bool churning = false;
  const auto churn = [&] { release(use(256 * kMiB)); };
  churn();
  // As another thread would, whenever the lock is let go for a wait.
  device->set_hook([&](Call call) {
    if (call != Call::wait_fence || churns == 1000 || std::exchange(churning, true)) return;
    ++churns;
    churn();
    churning = false;
  });
  release(use(200 * kMiB, side));
  EXPECT_EQ(refusal_of(7 * kGiB, side), Cause::device);
  EXPECT_LT(churns, 100);
}

TEST_P(AnyStrategy, ServesTheLastBytesUnderALimit) {
  options.memory_limit = kGiB;
  start();
  use(993 * kMiB);
  EXPECT_EQ(refusal_of(256), std::nullopt);
}

TEST_P(AnyStrategy, ForgetsStreamsThatOnlyRecordedBlocks) {
  start();
  for (int count = 0; count < 1000; ++count) {
    Stream stream = device->create_stream();
    void* block = use(kMiB);
    also_use_on(stream, block, kMiB);
    release(block);
    device->destroy_stream(stream);
    device->finish_all();
  }
  EXPECT_LT(device->usage().fences, 50U);
}

TEST_P(AnyStrategy, RejectsMisuseOfPools) {
  start();
  const PoolId pool = allocator->create_pool();
  EXPECT_EQ(error_of([&] { allocator->end_capture(pool); }), ErrorCode::invalid_argument);
  allocator->release_pool(pool);
  EXPECT_EQ(error_of([&] { allocator->release_pool(pool); }), ErrorCode::invalid_argument);
}

TEST_P(AnyStrategy, ABufferFreesItsBlockOnceHoweverItIsMoved) {
  start();
  {
    Buffer first(*allocator, 1000);
    Buffer second(*allocator, 5000);
    second = std::move(first);
    const Buffer third(std::move(second));
    EXPECT_EQ(third.size(), 1000U);
    EXPECT_EQ(stats().requested, 1000U);
  }
  EXPECT_EQ(stats().allocated, 0U);
}

class AutoGrowth : public Rig {
 protected:
  AutoGrowth() { options.strategy = Strategy::auto_growth; }
};

TEST_F(AutoGrowth, SplitsFromTheHighEndAndMergesWithinAChunk) {
  start();
  void* chunk = use(4096);
  release(chunk);
  void* high = use(1024);
  void* middle = use(1024);
  EXPECT_EQ(address_of(high), address_of(chunk) + 3072);
  EXPECT_EQ(address_of(middle), address_of(chunk) + 2048);
  ASSERT_EQ(allocator->chunks().size(), 1U);
  EXPECT_EQ(allocator->chunks()[0].blocks.size(), 3U);
  release({high, middle});
  EXPECT_EQ(use(4096), chunk);
}

TEST_F(AutoGrowth, TakesTheSmallestThatFitsAndTheLowestAmongEquals) {
  start();
  const std::vector<void*> blocks = {use(8192), use(2048), use(2048), use(1024)};
  release(blocks);
  EXPECT_EQ(use(2048), blocks[1]);
}

TEST_F(AutoGrowth, GrowsByTheChunkSizeOrByTheRequestIfOnlyThatFits) {
  options.chunk_size = 64 * kMiB;
  start(80 * kMiB);
  use_many(64, kMiB);
  EXPECT_EQ(device->calls(Call::allocate), 1U);
  use(kMiB);
  EXPECT_EQ(held(), 65 * kMiB);
}

TEST_F(AutoGrowth, FreeIdleChunkReleasesAtAFreeButNeverWaitsThere) {
  options.free_idle_chunk = true;
  start();
  void* other = use(kMiB);
  release(use(8 * kMiB));
  EXPECT_EQ(held(), 9 * kMiB);
  device->finish_all();
  release(other);
  EXPECT_EQ(held(), kMiB);
  EXPECT_EQ(stats().waits, 0U);
}

TEST_F(AutoGrowth, FreeWhenNoCacheHitReleasesBeforeGrowing) {
  options.free_when_no_cache_hit = true;
  start();
  release(use(8 * kMiB));
  use(16 * kMiB);
  EXPECT_EQ(stats().max_reserved, 16 * kMiB);
}

TEST_F(AutoGrowth, ExactWarmupReusesOnlyEqualSizesAndReleasesTheRestEachTimeItEnds) {
  options.strategy = Strategy::auto_growth_v2;
  start();
  for (int round = 0; round < 2; ++round) {
    allocator->set_warmup(true);
    release(use(8 * kMiB));
    release(use(8 * kMiB));
    void* kept = use(4 * kMiB);
    EXPECT_EQ(held(), 12 * kMiB);
    allocator->set_warmup(false);
    EXPECT_EQ(held(), 4 * kMiB);
    release(kept);
    release(use(kMiB));
    EXPECT_EQ(held(), 4 * kMiB);
  }
}

// The least that a framework has to write: host memory, whose work is always done.
class HostDevice final : public Device {
 public:
  DeviceInfo info() const override { return {.name = "host", .total_memory = kGiB}; }
  DeviceStatus available_memory(std::size_t& bytes) noexcept override { return store(bytes, kGiB); }
  DeviceStatus allocate(std::size_t bytes, Address& address) noexcept override {
    return store(address, address_of(std::aligned_alloc(256, bytes)));
  }
  DeviceStatus free(Address address) noexcept override {
    std::free(reinterpret_cast<void*>(address));
    return {};
  }
  DeviceStatus inspect_stream(Stream stream, StreamInfo& info) noexcept override {
    return store(info.id, address_of(stream));
  }
  DeviceStatus create_fence(Fence& /*fence*/) noexcept override { return {}; }
  DeviceStatus destroy_fence(Fence /*fence*/) noexcept override { return {}; }
  DeviceStatus record_fence(Fence /*fence*/, Stream /*stream*/, std::uint64_t /*id*/) noexcept override { return {}; }
  DeviceStatus query_fence(Fence /*fence*/) noexcept override { return {}; }
  DeviceStatus wait_fence(Fence /*fence*/, std::chrono::milliseconds /*timeout*/) noexcept override { return {}; }

 private:
  static DeviceStatus store(std::size_t& target, std::size_t value) {
    target = value;
    return {};
  }
};

TEST(OwnDevice, NeedsOnlyChunksAndFences) {
  Allocator allocator(std::make_shared<HostDevice>(), {.log_level = LogLevel::error});
  Buffer buffer(allocator, 100);
  static_cast<char*>(buffer.data())[99] = 1;
  buffer.reset();
  EXPECT_EQ(allocator.stats().reserved, 256U);
  allocator.empty_cache();
  EXPECT_EQ(allocator.stats().reserved, 0U);
  EXPECT_EQ(error_of([] { Allocator(std::make_shared<HostDevice>(), {.strategy = Strategy::cuda_malloc_async}); }),
            ErrorCode::unsupported);
  EXPECT_EQ(error_of([] { Allocator(nullptr); }), ErrorCode::invalid_argument);
}

}  // namespace
}  // namespace warmalloc::safety
