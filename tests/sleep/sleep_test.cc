#include <array>
#include <atomic>
#include <string>
#include <thread>
#include <vector>

#include "api/instance.h"
#include "sleep/rig.h"

namespace warmalloc::safety {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;
using Code = DeviceStatus::Code;

auto is_unreleased(Unreleased::Cause cause, std::size_t size, const std::string& words) {
  return AllOf(Field(&Unreleased::cause, cause), Field(&Unreleased::size, size),
               Field(&Unreleased::reason, HasSubstr(words)));
}

class Sleep : public SleepRig {
 protected:
  std::size_t on_host() const { return device->usage().host_bytes; }
  bool are_intact(const std::vector<Data>& blocks) const {
    return std::ranges::all_of(blocks, [&](Data data) { return is_intact(data); });
  }

  // Small and large, tagged and not, on two streams, with idle memory between.
  std::vector<Data> fill_a_mix() {
    void* idle = use(40 * kMiB);
    std::vector<Data> blocks = {fill(300), fill(200'000), fill(21 * kMiB + 512),
                                fill(3 * kMiB, device->create_stream()), fill_under("weights", 5 * kMiB)};
    release(idle);
    return blocks;
  }

  template <class Body>
  void capture(PoolId pool, const Body& body) {
    Stream stream = device->create_stream();
    allocator->begin_capture(pool, stream);
    device->begin_capture(stream);
    body(stream);
    device->end_capture(stream);
    allocator->end_capture(pool);
  }

  double round_trip_seconds() {
    const double before = stats().driver_seconds;
    allocator->sleep();
    EXPECT_EQ(held(), 0U);
    allocator->wake();
    RecordProperty("seconds", std::to_string(stats().driver_seconds - before));
    return stats().driver_seconds - before;
  }
};

TEST_F(Sleep, GivesAllMemoryBackAndWakeRestoresItAtTheSameAddresses) {
  const std::vector<Data> blocks = fill_a_mix();
  const Stats before = stats();

  const SleepReport report = allocator->sleep();
  EXPECT_EQ(held(), 0U);
  EXPECT_EQ(report.released, before.reserved);
  EXPECT_THAT(report.unreleased, IsEmpty());
  EXPECT_EQ(report.saved, before.allocated);
  EXPECT_EQ(stats().saved, on_host());
  EXPECT_EQ(stats().reserved, 0U);
  EXPECT_THAT(allocator->chunks(), IsEmpty());
  EXPECT_EQ(stats().allocated, before.allocated);
  allocator->check_invariants();

  const std::size_t asleep = stats().asleep;
  allocator->wake();
  EXPECT_TRUE(are_intact(blocks));
  EXPECT_EQ(held(), asleep);
  EXPECT_LE(held(), before.reserved - 38 * kMiB) << "idle memory does not wake";
  EXPECT_EQ(on_host() + stats().saved + stats().asleep, 0U);
}

TEST_F(Sleep, WorksOnADeviceWithSinglePagesOnly) {
  config.has_extents = false;
  start_marked();
  const std::vector<Data> blocks = {fill(2 * kMiB), fill(2 * kMiB)};
  allocator->sleep();
  allocator->wake();
  EXPECT_TRUE(are_intact(blocks));
}

TEST_F(Sleep, ContentsThatNeedNotBeKeptTakeNoHostMemory) {
  const Data cache = fill_under("kv_cache", kGiB, false);
  EXPECT_EQ(allocator->sleep().saved, 0U);
  EXPECT_EQ(device->calls(Call::allocate_pinned), 0U);
  allocator->wake();
  EXPECT_TRUE(is_backed(cache));
}

TEST_F(Sleep, WeightsCanWakeBeforeTheCacheAndUntaggedMemoryWakesWithThem) {
  const std::vector<Data> first = {fill(kMiB), fill_under("weights", kGiB)};
  const Data cache = fill_under("kv_cache", 4 * kGiB);
  allocator->sleep();

  allocator->wake({"weights"});
  EXPECT_TRUE(are_intact(first));
  EXPECT_EQ(stats().asleep, 4 * kGiB);
  EXPECT_EQ(on_host(), 4 * kGiB);
  release(use(kMiB));

  allocator->wake({"kv_cache"});
  EXPECT_TRUE(is_intact(cache));
}

TEST_F(Sleep, OnlyTheListedTagsSleepAndTheRestWorksOn) {
  const Data plain = fill(kMiB);
  fill_under("kv_cache", kGiB);
  EXPECT_EQ(allocator->sleep(std::vector<std::string>{}).released, 0U);
  EXPECT_EQ(allocator->sleep({"kv_cache"}).released, kGiB);
  EXPECT_TRUE(is_intact(plain) && is_intact(fill(kGiB)));
}

TEST_F(Sleep, RepeatingEitherCallChangesNothing) {
  const std::vector<Data> blocks = fill_a_mix();
  allocator->wake();
  allocator->sleep();
  const SleepReport again = allocator->sleep();
  EXPECT_EQ(again.released + again.saved, 0U);
  allocator->wake();
  allocator->wake();
  EXPECT_TRUE(are_intact(blocks));
}

TEST_F(Sleep, AnUnknownTagIsRefusedWithTheKnownOnes) {
  const Data data = fill_under("weights", kMiB);
  const auto refusal =
      fails_with(ErrorCode::invalid_argument, R"(no tag "wieghts"; the tags are "default", "weights")");
  EXPECT_THAT(([&] { allocator->sleep({"weights", "wieghts"}); }), refusal);
  EXPECT_THAT([&] { allocator->wake({"wieghts"}); }, refusal);
  EXPECT_TRUE(is_intact(data));
}

TEST_F(Sleep, AGraphsMemoryWakesWholeEvenWhereItsBlocksAreFree) {
  Data between_graphs;
  capture(allocator->create_pool(PoolKind::graph), [&](Stream stream) {
    between_graphs = fill(64 * kMiB, stream);
    release(between_graphs.pointer);
  });
  allocator->sleep();
  EXPECT_EQ(held(), 0U);
  allocator->empty_cache();
  allocator->wake();
  EXPECT_TRUE(is_intact(between_graphs));
}

TEST_F(Sleep, APoolThatIsReleasedMeanwhileDoesNotWake) {
  const PoolId pool = allocator->create_pool(PoolKind::graph);
  capture(pool, [&](Stream stream) { release(use(64 * kMiB, stream)); });
  allocator->sleep();
  allocator->release_pool(pool);
  allocator->wake();
  EXPECT_EQ(held(), 0U);
}

TEST_F(Sleep, BlocksFreedWhileAsleepDoNotWake) {
  const Data gone = fill(kGiB);
  const Data kept = fill(2 * kMiB);
  const Data shared = fill_under("weights", kGiB);
  also_use_on(device->create_stream(), shared.pointer, shared.size);
  allocator->sleep();
  const std::uint64_t calls = stats().driver_calls;
  release({gone.pointer, shared.pointer});
  EXPECT_EQ(stats().driver_calls, calls);

  allocator->wake();
  EXPECT_TRUE(is_intact(kept));
  EXPECT_EQ(held(), 2 * kMiB + kTailPage);
  EXPECT_TRUE(is_intact(fill(kGiB)));
}

TEST_F(Sleep, ARequestForSleepingMemorySaysSoEvenIfItWasCached) {
  use(512);
  release(use(512));
  fill_under("kv_cache", kMiB);
  allocator->sleep();
  EXPECT_THAT([&] { use(512); }, fails_with(ErrorCode::asleep, "untagged memory is asleep. Call wake"));
  EXPECT_THAT([&] { fill_under("kv_cache", 512, false); }, fails_with(ErrorCode::asleep, "\"kv_cache\" is asleep"));
  EXPECT_EQ(allocator->largest_free_block(), 0U);
  EXPECT_TRUE(is_intact(fill_under("new", kMiB)));
}

TEST_F(Sleep, IsRefusedDuringACaptureAsIsWake) {
  const Data data = fill(kMiB);
  fill_under("kv_cache", kMiB);
  allocator->sleep({"kv_cache"});
  capture(allocator->create_pool(PoolKind::graph), [&](Stream stream) {
    EXPECT_THAT([&] { allocator->sleep(); }, fails_with(ErrorCode::unsupported, "cannot sleep while a graph"));
    EXPECT_THAT([&] { allocator->wake(); }, fails_with(ErrorCode::unsupported, "cannot wake while a graph"));
    use(kMiB, stream);
  });
  EXPECT_TRUE(is_intact(data));
}

TEST_F(Sleep, WithoutHostMemoryItChangesNothingAndCanBeRetried) {
  config.host_capacity = kGiB;
  start_marked();
  const Data kept = fill(600 * kMiB);
  const Data extra = fill_under("weights", 600 * kMiB);
  release(use(100 * kMiB));
  const std::size_t before = held();

  EXPECT_THAT([&] { allocator->sleep(); }, ThrowsMessage<OutOfMemory>(HasSubstr("pinned memory")));
  EXPECT_EQ(held(), before);
  EXPECT_EQ(on_host(), 0U);
  EXPECT_TRUE(are_intact({kept, extra, fill(kMiB)}));

  release(extra.pointer);
  allocator->sleep();
  allocator->wake();
  EXPECT_TRUE(is_intact(kept));
}

TEST_F(Sleep, AWakeWithoutRoomChangesNothingAndCanBeRetried) {
  start_marked(4 * kGiB);
  const std::vector<Data> blocks = {fill(kGiB), fill_under("weights", 2 * kGiB)};
  allocator->sleep();
  ASSERT_TRUE(device->set_neighbour_bytes(2 * kGiB));

  EXPECT_THAT([&] { allocator->wake(); }, ThrowsMessage<OutOfMemory>(HasSubstr("waking needs 3.00 GiB")));
  EXPECT_EQ(held(), 0U);
  EXPECT_THAT([&] { use(512); }, fails_with(ErrorCode::asleep, "asleep"));

  device->set_neighbour_bytes(0);
  allocator->set_limit(2 * kGiB);
  EXPECT_THAT([&] { allocator->wake(); }, ThrowsMessage<OutOfMemory>(HasSubstr("the limit is 2.00 GiB")));
  allocator->set_limit(0);
  allocator->wake();
  EXPECT_TRUE(are_intact(blocks));
}

TEST_F(Sleep, AWakeDrawsOnWhatOthersHaveCached) {
  start_marked(4 * kGiB);
  const Data cache = fill_under("kv_cache", 3 * kGiB);
  allocator->sleep({"kv_cache"});
  release(use(3 * kGiB));
  allocator->wake();
  EXPECT_TRUE(is_intact(cache));
}

TEST_F(Sleep, NoFailingDriverCallLosesAnything) {
  options.log_level = LogLevel::off;
  for (const std::uint64_t times : {std::uint64_t{1}, SimulatedDevice::Failure::kSticky}) {
    for (std::uint64_t nth = 1;; ++nth) {
      SCOPED_TRACE(testing::Message() << "call " << nth << " fails " << times << " times");
      start_marked();
      const std::vector<Data> blocks = fill_a_mix();
      device->inject({.nth = nth, .times = times});
      // Pinned memory that the driver will not take back can only be leaked.
      device->set_hook([&](Call call) {
        if (call == Call::free_pinned && device->injected_failures() > 0) device->clear_failures();
      });
      try {
        allocator->sleep();
        allocator->wake();
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ErrorCode::device_failure);
      }
      const bool was_hit = device->injected_failures() > 0;
      device->clear_failures();
      allocator->check_invariants();

      EXPECT_THAT(allocator->sleep().unreleased, IsEmpty());
      EXPECT_EQ(held(), 0U);
      allocator->wake();
      ASSERT_TRUE(are_intact(blocks));
      if (!was_hit) break;
    }
  }
}

TEST_F(Sleep, WhatTheDriverWillNotUnmapIsReported) {
  const Data data = fill(2 * kMiB);
  const std::size_t before = held();
  device->inject({.call = Call::unmap_pages, .times = SimulatedDevice::Failure::kSticky});
  EXPECT_THAT(allocator->sleep().unreleased,
              ElementsAre(is_unreleased(Unreleased::Cause::driver, before, "could not release memory")));
  device->clear_failures();
  allocator->wake();
  EXPECT_TRUE(is_intact(data));
}

TEST_F(Sleep, APoolOfChunksIsReportedButGivesUpItsIdleOnes) {
  const PoolId pool = allocator->create_pool();
  allocator->begin_routing(pool, [](Stream) { return true; });
  const Data data = fill(12 * kMiB);
  release(use(32 * kMiB));
  allocator->end_routing(pool);

  EXPECT_THAT(allocator->sleep().unreleased,
              ElementsAre(is_unreleased(Unreleased::Cause::chunk_pool, 12 * kMiB, "plain chunks")));
  EXPECT_EQ(held(), 12 * kMiB);
  EXPECT_TRUE(is_intact(data));
}

TEST_F(Sleep, AStrategyWithoutMappedMemoryIsReportedButItsTagsSleep) {
  for (const Strategy strategy : {Strategy::auto_growth, Strategy::auto_growth_v2, Strategy::cuda_malloc_async}) {
    options.strategy = strategy;
    start_marked();
    const std::vector<Data> blocks = {fill(64 * kMiB), fill_under("weights", kGiB)};
    release(use(kGiB));
    EXPECT_THAT(allocator->sleep().unreleased,
                ElementsAre(is_unreleased(Unreleased::Cause::strategy, 64 * kMiB, to_string(strategy))));
    EXPECT_EQ(held(), 64 * kMiB);
    allocator->wake();
    EXPECT_TRUE(are_intact(blocks));
  }
}

TEST_F(Sleep, ADeviceWithoutVirtualMemoryIsReported) {
  config.page_size = 0;
  start_marked();
  const Data data = fill_under("weights", 64 * kMiB);
  EXPECT_THAT(allocator->sleep({"weights"}).unreleased,
              ElementsAre(is_unreleased(Unreleased::Cause::strategy, 64 * kMiB, "no virtual memory calls")));
  EXPECT_TRUE(is_intact(data));
}

TEST_F(Sleep, TheReserveGoesTooAndComesBackWithTheLastTag) {
  allocator->reserve(2 * kGiB);
  fill_under("kv_cache", kGiB);
  allocator->sleep();
  allocator->reserve(3 * kGiB);
  allocator->wake({kDefaultTag});
  EXPECT_EQ(held(), 0U);
  allocator->wake();
  EXPECT_EQ(held(), 3 * kGiB);
}

TEST_F(Sleep, PeersReachWhatHasWoken) {
  const Data data = fill(kGiB);
  allocator->sleep();
  allocator->enable_peer_access(1);
  allocator->wake();
  EXPECT_TRUE(device->is_open_to_peer(data.pointer, data.size, 1));
}

TEST_F(Sleep, APlanOutlastsIt) {
  const Data weights = fill(100 * kMiB);
  const auto run_steps = [&](int count) {
    for (int step = 0; step < count; ++step) {
      std::vector<void*> blocks;
      for (std::size_t layer = 0; layer < 40; ++layer) blocks.push_back(use((2 + layer * 7 % 23) * kMiB));
      release(blocks);
    }
  };
  run_steps(20);
  const Stats before = stats();
  ASSERT_EQ(before.phase, Phase::planned);

  for (int turn = 0; turn < 5; ++turn) {
    allocator->sleep();
    allocator->wake();
    run_steps(1);
    const std::uint64_t calls = stats().driver_calls;
    run_steps(3);
    EXPECT_EQ(stats().driver_calls, calls);
  }
  EXPECT_EQ(stats().plans_made, before.plans_made);
  EXPECT_TRUE(is_intact(weights));
}

// An extent that many blocks share is no larger than PyTorch's, or the last of them would pin more than it does there.
double most_seconds_for_70_gib(std::size_t block_size) { return block_size >= 256 * kMiB ? 0.06 : 0.65; }

TEST_F(Sleep, ARoundTripOfTaggedBlocksCostsOneHandleForEachCellOrHugeBlock) {
  for (const std::size_t size : {8 * kMiB, 112 * kMiB, 35 * kGiB}) {
    start_marked();
    const TagScope scope(*allocator, "weights");
    use_many(70 * kGiB / size, size);
    EXPECT_LT(round_trip_seconds(), most_seconds_for_70_gib(size)) << size;
    EXPECT_LT(round_trip_seconds(), most_seconds_for_70_gib(size)) << size;
  }
}

TEST_F(Sleep, ARoundTripOfUntaggedBlocksCostsTheSame) {
  for (const std::size_t size : {112 * kMiB, kGiB, 35 * kGiB}) {
    start_marked();
    use_many(70 * kGiB / size, size);
    EXPECT_LT(round_trip_seconds(), most_seconds_for_70_gib(size)) << size;
    EXPECT_LT(round_trip_seconds(), most_seconds_for_70_gib(size)) << size;
  }
}

TEST_F(Sleep, CopiesAndDriverCallsHoldNoLock) {
  const Data data = fill(kGiB);
  std::vector<void*> to_free = use_many(6, 64 * kMiB);
  std::vector calls = {Call::copy_from_host, Call::create_extent, Call::unmap_pages,
                       Call::copy_to_host,   Call::synchronize,   Call::allocate_pinned};
  device->set_hook([&](Call call) {
    if (calls.empty() || call != calls.back()) return;
    calls.pop_back();
    release(to_free[calls.size()]);
    EXPECT_EQ(allocator->try_allocate(512), nullptr);
    allocator->check_invariants();
  });
  allocator->sleep();
  allocator->wake();
  device->set_hook(nullptr);
  EXPECT_THAT(calls, IsEmpty());
  EXPECT_TRUE(is_intact(data));
}

TEST_F(Sleep, ThreadsMaySleepWakeAndAllocateAtOnce) {
  const Data weights = fill_under("weights", 100 * kMiB);
  const auto take_turns = [&] {
    for (int turn = 0; turn < 50; ++turn) {
      allocator->sleep();
      allocator->wake();
    }
  };
  std::atomic<bool> done = false;
  std::thread requests([&] {
    for (std::size_t count = 0; !done; ++count) {
      release(allocator->try_allocate((1 + count % 50) * kMiB / 2));
      if (count % 16 == 0) allocator->empty_cache();
    }
  });
  std::thread other(take_turns);
  take_turns();
  other.join();
  done = true;
  requests.join();
  EXPECT_TRUE(is_intact(weights));
}

TEST_F(Sleep, AFailureOnOneDeviceChangesNoOther) {
  using Direction = internal::Sleep::Direction;
  const Data data = fill(kGiB);
  const auto second_device = std::make_shared<SimulatedDevice>(SimulatedDevice::Config{.ordinal = 1});
  Allocator second(second_device);
  ASSERT_NE(second.allocate(kGiB), nullptr);
  const std::vector both = {&internal::Instance::of(*allocator).sleep, &internal::Instance::of(second).sleep};

  second_device->inject({.call = Call::allocate_pinned, .code = Code::out_of_memory});
  EXPECT_THROW(internal::Sleep::change(both, {Direction::sleep, {kAllTags}}), OutOfMemory);
  EXPECT_TRUE(is_intact(data));
  EXPECT_EQ(on_host() + device->calls(Call::unmap_pages), 0U);

  EXPECT_EQ(internal::Sleep::change(both, {Direction::sleep, {kAllTags}}).released, 2 * (kGiB + kTailPage));
  second.set_limit(kMiB);
  EXPECT_THROW(internal::Sleep::change(both, {Direction::wake, {kAllTags}}), OutOfMemory);
  EXPECT_EQ(held(), 0U);

  second.set_limit(0);
  internal::Sleep::change(both, {Direction::wake, {kAllTags}});
  EXPECT_TRUE(is_intact(data));
}

TEST_F(Sleep, ModelsThatSwapCanKeepTheirHostMemory) {
  const std::vector<std::string> models{"actor", "critic"};
  std::vector weights{fill_under("actor", 300 * kMiB), fill_under("critic", 300 * kMiB)};
  for (std::size_t turn = 0; turn < 10; ++turn) {
    allocator->sleep({models[turn % 2]}, HostMemory::keep);
    allocator->wake({models[turn % 2]});
    EXPECT_TRUE(is_intact(weights[turn % 2]));
  }
  EXPECT_EQ(device->calls(Call::allocate_pinned), 2U);
  EXPECT_EQ(stats().saved, 0U);

  weights.push_back(fill_under("actor", 100 * kMiB));
  allocator->sleep();
  EXPECT_EQ(device->calls(Call::allocate_pinned), 3U) << "only the model that has grown needs more";
  allocator->wake();
  for (const Data& data : weights) EXPECT_TRUE(is_intact(data));
  EXPECT_EQ(on_host(), 0U);
}

TEST_F(Sleep, AWakeThatLacksRoomAsksTheCallback) {
  const Data weights = fill_under("weights", kGiB);
  allocator->sleep({"weights"});
  allocator->set_limit(3 * kGiB / 2);
  void* bucket = allocator->allocate(kGiB);
  allocator->set_out_of_memory_callback([&](const OutOfMemory& /*error*/) { return allocator->deallocate(bucket); });
  allocator->wake();
  EXPECT_TRUE(is_intact(weights));
  EXPECT_EQ(stats().out_of_memory_errors, 0U);
}

TEST_F(Sleep, AnAllocatorThatEndsAsleepLeaksNothing) {
  fill_a_mix();
  allocator->sleep();
  allocator.reset();
  EXPECT_EQ(on_host() + device->usage().address_bytes, 0U);
}

}  // namespace
}  // namespace warmalloc::safety
