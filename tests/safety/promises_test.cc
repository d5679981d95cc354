// Promises of docs/safety.md that must also hold beside other threads, a reserve or a failing driver.
#include <cstdint>
#include <future>
#include <utility>
#include <vector>

#include "safety/rig.h"

namespace warmalloc::safety {
namespace {

using Promises = RigForEachStrategy;
WARMALLOC_FOR_EACH_STRATEGY(Promises);

bool is_release(Call call) {
  return call == Call::free || call == Call::unmap_pages || call == Call::destroy_extent || call == Call::pool_trim;
}

TEST_P(Promises, NoReleaseStartsOnceACaptureHasBegun) {
  start();
  release(use_many(10, 64 * kMiB));
  const PoolId pool = allocator->create_pool();
  std::promise<void> begun;
  allocator->add_observer([&](const MemoryEvent& event) {
    if (event.kind == MemoryEvent::Kind::capture_begun) begun.set_value();
  });
  int releases = 0;
  std::future<void> capture;
  device->set_hook([&](Call call) {
    if (!is_release(call) || releases++ > 0) return;
    capture = std::async(std::launch::async, [&] { allocator->begin_capture(pool, [](Stream) { return false; }); });
    begun.get_future().wait();
    stats();  // Gets the lock only once begin_capture is waiting for this release.
  });
  allocator->empty_cache();
  capture.get();
  EXPECT_EQ(releases, 1);
  allocator->end_capture(pool);
  allocator->empty_cache();
  EXPECT_EQ(held(), 0U);
}

TEST_P(Promises, BlocksAreAlignedAfterAReserveOfAnOddSize) {
  options.alignment = 512;
  start();
  allocator->reserve(1'000'100);
  for (void* block : use_many(50, 700)) EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block) % 512, 0U);
}

// The hook would never get the lock if the call were made under it.
TEST_P(Promises, ACacheHitDoesNotWaitForAnotherThreadsDriverCall) {
  start();
  Stream other = device->create_stream();
  allocator->declare_permanent_stream(other);
  int calls = 0;
  device->set_hook([&](Call call) {
    const bool takes = call == Call::allocate || call == Call::reserve_addresses || call == Call::create_extent ||
                       call == Call::map_extent || call == Call::grant_access || call == Call::available_memory;
    if (takes || is_release(call) || call == Call::free_addresses) calls += allocator->owns(&calls) ? 0 : 1;
  });
  allocator->reserve(64 * kMiB);
  release(use(kGiB, other));
  release(use(2 * kGiB, device->create_stream()));
  allocator->empty_cache();
  EXPECT_GE(calls, 3);
}

TEST_F(Rig, AnUnmapThatFailsMidwayLeavesNoUnmappedMemoryToHandOut) {
  config.partial_unmaps = true;
  start();
  release(use(240 * kMiB));
  device->inject({.call = Call::unmap_pages, .nth = 3});
  EXPECT_THROW(allocator->empty_cache(), Error);
  allocator->check_invariants();
  use_many(64, 4 * kMiB);
}

// A capture forbids the unmap that would undo the mapping.
TEST_F(Rig, MemoryThatCouldNotBeOpenedDuringACaptureGoesBackLater) {
  start();
  const PoolId pool = allocator->create_pool(PoolKind::graph);
  allocator->begin_capture(pool, device->create_stream());
  device->inject({.call = Call::grant_access,
                  .times = SimulatedDevice::Failure::kSticky,
                  .code = DeviceStatus::Code::out_of_memory});
  EXPECT_THROW(static_cast<void>(allocator->allocate({.bytes = kGiB, .pool = pool})), OutOfMemory);
  device->clear_failures();
  allocator->release_pool(pool);
  ASSERT_GT(held(), 0U);

  device->inject({.call = Call::unmap_pages});
  EXPECT_THROW(allocator->empty_cache(), Error);
  allocator->check_invariants();
  allocator->empty_cache();
  EXPECT_EQ(held(), 0U);
  EXPECT_EQ(stats().address_space, 0U);
}

class SixStreams : public Rig {
 protected:
  SixStreams() {
    start();
    for (Stream& stream : streams_) allocator->declare_permanent_stream(stream = device->create_stream());
  }

  // Each stream's step needs more addresses than its range has left.
  void steps(int count) {
    for (int index = 0; index < count; ++index) {
      for (Stream stream : streams_) {
        void* first = use(300 * kMiB, stream);
        void* second = use(400 * kMiB, stream);
        release(first);
        release(use(500 * kMiB, stream));
        release(second);
      }
    }
  }

 private:
  std::vector<Stream> streams_ = std::vector<Stream>(6);
};

TEST_F(SixStreams, EndingWarmupDoesNotFailForLackOfAddressesAndPlansLater) {
  steps(2);
  device->inject({.call = Call::reserve_addresses, .times = SimulatedDevice::Failure::kSticky});
  EXPECT_NO_THROW(allocator->set_warmup(false));
  device->clear_failures();
  steps(60);
  EXPECT_EQ(allocator->plans().size(), 6U);
}

TEST_F(SixStreams, EndingWarmupDoesNotCallADriverThatHasShutDown) {
  steps(2);
  device->shut_down();
  EXPECT_THROW(use(8 * kGiB), Error);
  const std::uint64_t calls = device->calls();
  EXPECT_NO_THROW(allocator->set_warmup(false));
  EXPECT_EQ(device->calls(), calls);
  allocator.reset();
  EXPECT_THAT(std::exchange(device, nullptr)->violations(), testing::IsEmpty());
}

}  // namespace
}  // namespace warmalloc::safety
