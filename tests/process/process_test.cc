#include "warmalloc/process.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <latch>
#include <thread>

#include "warmalloc/c_api.h"
#include "warmalloc/simulated_device.h"
#include "warmalloc/trace.h"

namespace warmalloc {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr std::size_t kMiB = std::size_t{1} << 20;

// GoogleTest prints nothing from a child process, so this does.
int exit_status() {
  const auto& result = *::testing::UnitTest::GetInstance()->current_test_info()->result();
  for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
  return result.Failed() ? EXIT_FAILURE : EXIT_SUCCESS;
}

// Process-wide allocators are never destroyed, so each test gets a process. Its devices are simulated.
void in_new_process(const std::function<void()>& body, const char* expected_output = "") {
  const auto run = [&] {
    for (const auto& [name, value] : environment_flags()) unsetenv(name.c_str());
    setenv("FLAGS_warmalloc_device", "simulated", 1);
    body();
    std::exit(exit_status());
  };
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(EXIT_SUCCESS), expected_output);
}

void* c_malloc(std::size_t bytes, int device = 0, Stream stream = nullptr) {
  void* block = nullptr;
  EXPECT_EQ(warmalloc_malloc(&block, bytes, device, stream), WARMALLOC_OK) << warmalloc_last_error();
  return block;
}

SimulatedDevice& simulator() { return dynamic_cast<SimulatedDevice&>(allocator().device()); }

std::string last_error() { return warmalloc_last_error(); }

TEST(Process, CAndCxxShareOneAllocator) {
  in_new_process([] {
    void* from_c = c_malloc(kMiB);
    void* from_cxx = allocator().allocate(2 * kMiB);
    EXPECT_EQ(allocated(), 3 * kMiB);
    EXPECT_TRUE(deallocate(from_c));
    EXPECT_EQ(warmalloc_free(from_cxx), WARMALLOC_OK);
    EXPECT_EQ(allocated(), 0U);
    EXPECT_EQ(max_allocated(), 3 * kMiB);
    reset_peak_stats();
    EXPECT_EQ(max_allocated(), 0U);
    EXPECT_EQ(last_error(), "");
  });
}

TEST(Process, TheReportOnARefusalInCIsWrittenWhenItIsRead) {
  in_new_process([] {
    setenv("FLAGS_gpu_memory_limit_mb", "64", 1);
    int reports = 0;
    allocator().set_notes_callback([&] { return ++reports, FrameworkNotes(); });
    void* kept = c_malloc(48 * kMiB);
    const auto refuse = [] {
      void* block = nullptr;
      EXPECT_EQ(warmalloc_malloc(&block, 32 * kMiB, 0, nullptr), WARMALLOC_OUT_OF_MEMORY);
    };
    refuse();
    EXPECT_EQ(reports, 0);
    for (int read = 0; read < 2; ++read) EXPECT_THAT(last_error(), HasSubstr("not known beyond the job's live blocks"));
    EXPECT_EQ(reports, 1);

    refuse();
    EXPECT_EQ(warmalloc_free(&kept), WARMALLOC_INVALID_POINTER);
    EXPECT_THAT(last_error(), HasSubstr("not a live block"));

    refuse();
    deallocate(kept);
    EXPECT_THAT(last_error(), AllOf(HasSubstr("with 48.00 MiB allocated"), HasSubstr("has 0 B allocated")));
  });
}

TEST(Process, UnusedDevicesAreNeverOpened) {
  in_new_process([] {
    set_warmup(false);
    empty_cache();
    EXPECT_EQ(max_reserved(0), 0U);
    reset_peak_stats(1);
    EXPECT_THAT(effective_options(2), ::testing::Not(IsEmpty()));
    EXPECT_EQ(warmalloc_retire_stream(2, nullptr), WARMALLOC_OK);
    EXPECT_THAT(active_devices(), IsEmpty());
    c_malloc(1, 3);
    empty_cache();
    EXPECT_THAT(active_devices(), ElementsAre(3));
  });
}

TEST(Process, AskingForMemoryInfoClaimsNothingAndLeavesTheFlagsOpen) {
  in_new_process([] {
    setenv("FLAGS_initial_gpu_memory_in_mb", "64", 1);
    EXPECT_EQ(memory_info().used, 0U);
    EXPECT_THAT(active_devices(), IsEmpty());
    set_flags({{"FLAGS_gpu_memory_limit_mb", "128"}});
    EXPECT_EQ(memory_info().total, 128 * kMiB);
    c_malloc(1);
    EXPECT_EQ(memory_info().used, 64 * kMiB);
  });
}

TEST(Process, EndingWarmupOnOneDeviceHoldsUpNoOther) {
  in_new_process([] {
    setenv("FLAGS_use_auto_growth_v2", "1", 1);
    deallocate(c_malloc(kMiB));
    void* block = nullptr;
    simulator().set_hook([&](SimulatedDevice::Call call) {
      if (call == SimulatedDevice::Call::free) std::thread([&] { block = c_malloc(kMiB, 1); }).join();
    });
    set_warmup(false);
    simulator().set_hook(nullptr);
    EXPECT_NE(block, nullptr);
  });
}

TEST(Process, BlocksFindTheirDevice) {
  in_new_process([] {
    setenv("CUDA_DEVICE_MEMORY_LIMIT_1", "64m", 1);
    void* blocks[] = {c_malloc(kMiB, 2), c_malloc(2 * kMiB, 0), c_malloc(3 * kMiB, 1)};
    EXPECT_THAT(active_devices(), ElementsAre(0, 1, 2));
    EXPECT_THAT((std::vector{allocated(0), allocated(1), allocated(2)}), ElementsAre(2 * kMiB, 3 * kMiB, kMiB));
    EXPECT_EQ(stats(0).limit, 0U);
    EXPECT_EQ(memory_info(1).total, 64 * kMiB);
    for (void* block : blocks) {
      EXPECT_EQ(warmalloc_record_stream(block, nullptr), WARMALLOC_OK);
      EXPECT_EQ(warmalloc_free(block), WARMALLOC_OK);
    }
    EXPECT_EQ(warmalloc_empty_cache(), WARMALLOC_OK);
    EXPECT_EQ(reserved(0) + reserved(1) + reserved(2), 0U);
  });
}

TEST(Process, WarmupAlsoHoldsForAllocatorsMadeLater) {
  in_new_process([] {
    EXPECT_EQ(allocator(0).stats().phase, Phase::warmup);
    set_warmup(false);
    EXPECT_EQ(stats(0).phase, Phase::steady);
    EXPECT_EQ(allocator(1).stats().phase, Phase::steady);
    EXPECT_EQ(warmalloc_set_warmup(7), WARMALLOC_OK);
    EXPECT_EQ(stats(1).phase, Phase::warmup);
  });
}

TEST(Process, NoGpuIsAnErrorAndNeverSimulatedMemory) {
  in_new_process([] {
    unsetenv("FLAGS_warmalloc_device");
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    void* block = &block;
    EXPECT_EQ(warmalloc_malloc(&block, 1, 0, nullptr), WARMALLOC_NO_DEVICE);
    EXPECT_EQ(block, nullptr);
    EXPECT_THAT(last_error(), HasSubstr("CUDA"));
    EXPECT_THAT(active_devices(), IsEmpty());

    set_flags({{"FLAGS_warmalloc_device", "simulated"}});
    EXPECT_NE(c_malloc(1), nullptr);
  });
}

TEST(CInterface, MisuseIsReportedAndHarmsNothing) {
  const auto body = [] {
    void* block = &block;
    EXPECT_EQ(warmalloc_free(block), WARMALLOC_INVALID_POINTER);
    void* live = c_malloc(kMiB);
    void* freed = c_malloc(kMiB);
    EXPECT_EQ(warmalloc_free(freed), WARMALLOC_OK);

    EXPECT_EQ(warmalloc_free(freed), WARMALLOC_INVALID_POINTER);
    EXPECT_FALSE(deallocate(static_cast<char*>(live) + 256));
    EXPECT_EQ(warmalloc_record_stream(freed, nullptr), WARMALLOC_INVALID_POINTER);
    EXPECT_THAT(last_error(), HasSubstr("not a live block"));
    EXPECT_EQ(warmalloc_malloc(nullptr, 1, 0, nullptr), WARMALLOC_INVALID_ARGUMENT);
    EXPECT_NE(warmalloc_malloc(&block, SIZE_MAX, 0, nullptr), WARMALLOC_OK);
    EXPECT_EQ(block, nullptr);
    for (const int device : {-1, 64, INT_MIN, INT_MAX}) {
      EXPECT_EQ(warmalloc_malloc(&block, 1, device, nullptr), WARMALLOC_NO_DEVICE);
      EXPECT_EQ(warmalloc_reset_peak_stats(device), WARMALLOC_NO_DEVICE);
      EXPECT_THAT(last_error(), HasSubstr(std::to_string(device)));
    }
    EXPECT_EQ(warmalloc_set_flag(nullptr, "1"), WARMALLOC_INVALID_ARGUMENT);

    EXPECT_EQ(c_malloc(0), nullptr);
    EXPECT_EQ(warmalloc_free(nullptr), WARMALLOC_OK);
    EXPECT_EQ(warmalloc_record_stream(nullptr, nullptr), WARMALLOC_OK);
    EXPECT_EQ(allocated(), kMiB);
  };
  in_new_process(body, "warmalloc: error: cannot free");
}

TEST(CInterface, EachThreadHasItsOwnLastError) {
  in_new_process([] {
    EXPECT_EQ(warmalloc_reserve(1, -1), WARMALLOC_NO_DEVICE);
    std::thread([] {
      EXPECT_EQ(last_error(), "");
      EXPECT_EQ(warmalloc_reserve(1, -2), WARMALLOC_NO_DEVICE);
    }).join();
    c_malloc(1);
    EXPECT_THAT(last_error(), HasSubstr("device -1"));
  });
}

TEST(CInterface, StatisticsServeOlderAndNewerCallers) {
  in_new_process([] {
    c_malloc(kMiB);
    struct {
      warmalloc_stats known;
      std::uint64_t added_later = 7;
    } caller{};
    caller.known.max_allocated = 7;

    EXPECT_EQ(warmalloc_get_stats(&caller.known, offsetof(warmalloc_stats, max_allocated), 0), WARMALLOC_OK);
    EXPECT_EQ(caller.known.allocated, kMiB);
    EXPECT_EQ(caller.known.max_allocated, 7U);

    EXPECT_EQ(warmalloc_get_stats(&caller.known, sizeof caller, 0), WARMALLOC_OK);
    EXPECT_EQ(caller.known.max_allocated, kMiB);
    EXPECT_EQ(caller.known.no_plan_reason, stats().no_plan_reason);
    EXPECT_EQ(caller.added_later, 0U);

    EXPECT_EQ(warmalloc_get_stats(&caller.known, 0, 0), WARMALLOC_INVALID_ARGUMENT);
    EXPECT_EQ(warmalloc_get_stats(nullptr, sizeof caller, 0), WARMALLOC_INVALID_ARGUMENT);
  });
}

TEST(CInterface, StatisticsKeepTheirReleasedPlaces) {
  EXPECT_EQ(offsetof(warmalloc_stats, requested), 32U);
  EXPECT_EQ(offsetof(warmalloc_stats, plan_share), 200U);
  EXPECT_EQ(offsetof(warmalloc_stats, no_plan_reason), 224U);
  EXPECT_EQ(offsetof(warmalloc_stats, handles), 480U);
}

TEST(CInterface, StatisticsTellTheCost) {
  in_new_process([] {
    c_malloc(64 * kMiB);
    warmalloc_stats in_c;
    ASSERT_EQ(warmalloc_get_stats(&in_c, sizeof in_c, 0), WARMALLOC_OK);
    EXPECT_GT(in_c.handles, 0U);
    EXPECT_GT(in_c.driver_seconds, 0);
    EXPECT_EQ(in_c.driver_time_is_priced, 1U);
  });
}

TEST(CInterface, AGraphPoolIsCapturedIntoRestoredAndTrimmed) {
  in_new_process([] {
    const std::array streams = {simulator().create_stream(), simulator().create_stream()};
    std::uint64_t pool = 0;
    ASSERT_EQ(warmalloc_create_pool(&pool, WARMALLOC_POOL_GRAPH, 0), WARMALLOC_OK);
    void* block = nullptr;
    for (const std::size_t bytes : {256 * kMiB, 512 * kMiB}) {
      EXPECT_EQ(warmalloc_begin_capture(pool, 0, streams.data(), 1), WARMALLOC_OK);
      warmalloc_free(block = c_malloc(bytes, 0, streams[0]));
      EXPECT_EQ(warmalloc_end_capture(pool, 0), WARMALLOC_OK);
    }
    EXPECT_EQ(reserved(), 514 * kMiB);  // With the page after the block.
    EXPECT_EQ(warmalloc_malloc_at(pool, block, kMiB, 0, streams[0]), WARMALLOC_OK);
    EXPECT_EQ(warmalloc_malloc_at(pool, block, kMiB, 0, streams[0]), WARMALLOC_INVALID_ARGUMENT);
    EXPECT_EQ(warmalloc_free(block), WARMALLOC_OK);
    EXPECT_EQ(warmalloc_trim_pool(pool, 0), WARMALLOC_OK);
    EXPECT_EQ(reserved(), 0U);

    EXPECT_EQ(warmalloc_begin_routing(pool, 0, streams.data(), streams.size()), WARMALLOC_OK);
    for (Stream stream : {streams[0], streams[1], Stream{}}) c_malloc(kMiB, 0, stream);
    EXPECT_EQ(warmalloc_end_routing(pool, 0), WARMALLOC_OK);
    EXPECT_EQ(explain().account.pools_live, 2 * kMiB);
    EXPECT_EQ(warmalloc_release_pool(pool, 0), WARMALLOC_OK);
  });
}

TEST(CInterface, APoolsBadArgumentsAreRefused) {
  in_new_process([] {
    std::uint64_t pool = 7;
    EXPECT_EQ(warmalloc_create_pool(nullptr, WARMALLOC_POOL_CHUNKS, 0), WARMALLOC_INVALID_ARGUMENT);
    EXPECT_EQ(warmalloc_create_pool(&pool, 2, 0), WARMALLOC_INVALID_ARGUMENT);
    EXPECT_EQ(warmalloc_trim_pool(1, 0), WARMALLOC_INVALID_ARGUMENT);
    EXPECT_THAT(active_devices(), IsEmpty());
    ASSERT_EQ(warmalloc_create_pool(&pool, WARMALLOC_POOL_CHUNKS, 0), WARMALLOC_OK);
    EXPECT_EQ(warmalloc_begin_capture(pool, 0, nullptr, 1), WARMALLOC_INVALID_ARGUMENT);
    EXPECT_EQ(warmalloc_end_capture(pool, 0), WARMALLOC_INVALID_ARGUMENT);
    EXPECT_EQ(warmalloc_release_pool(pool + 1, 0), WARMALLOC_INVALID_ARGUMENT);
  });
}

TEST(CInterface, AnExplanationIsCutOffToFitAndOpensNoDevice) {
  in_new_process([] {
    std::array<char, 4096> text{};
    EXPECT_EQ(warmalloc_explain(text.data(), text.size(), 0), WARMALLOC_OK);
    EXPECT_THAT(text.data(), HasSubstr("not in use"));
    EXPECT_THAT(active_devices(), IsEmpty());
    c_malloc(kMiB);
    EXPECT_EQ(warmalloc_explain(text.data(), text.size(), 0), WARMALLOC_OK);
    EXPECT_EQ(text.data(), explain().text);
    EXPECT_EQ(warmalloc_explain(text.data(), 5, 0), WARMALLOC_OK);
    EXPECT_STREQ(text.data(), "warm");
    EXPECT_EQ(warmalloc_explain(text.data(), 0, 0), WARMALLOC_INVALID_ARGUMENT);
    EXPECT_EQ(warmalloc_explain(text.data(), text.size(), -1), WARMALLOC_NO_DEVICE);
  });
}

TEST(CInterface, DeclaredStreamsHitTheCacheWithoutTheDriver) {
  in_new_process([] {
    const Stream stream = simulator().create_stream();
    EXPECT_EQ(warmalloc_declare_permanent_stream(0, stream), WARMALLOC_OK);
    warmalloc_free(c_malloc(kMiB, 0, stream));
    const auto calls = simulator().calls();
    warmalloc_free(c_malloc(kMiB, 0, stream));
    EXPECT_EQ(simulator().calls(), calls);

    EXPECT_EQ(warmalloc_retire_stream(0, stream), WARMALLOC_OK);
    simulator().destroy_stream(stream);
    empty_cache();
    EXPECT_EQ(reserved(), 0U);
    EXPECT_THAT(simulator().violations(), IsEmpty());
  });
}

TEST(ProcessFlags, TheProgramOverridesTheEnvironment) {
  in_new_process([] {
    setenv("FLAGS_warmalloc_headroom", "1G", 1);
    setenv("FLAGS_use_auto_growth_v2", "1", 1);
    set_flags({{"FLAGS_warmalloc_headroom", "2M"}});
    EXPECT_EQ(effective_options().front().source, "FLAGS_use_auto_growth_v2");
    EXPECT_EQ(stats().strategy, Strategy::auto_growth_v2);
    EXPECT_EQ(allocator().options().headroom, 2 * kMiB);
    EXPECT_EQ(effective_options().front().value, "auto_growth_v2");
  });
}

TEST(ProcessFlags, BadOnesAreNamedAndChangeNothing) {
  in_new_process([] {
    for (const char* name : {"FLAGS_gpu_memory_limit_mb", "CUDA_DEVICE_MEMORY_LIMIT_3", "FLAGS_use_autogrowth_v2"}) {
      EXPECT_EQ(warmalloc_set_flag(name, "abc"), WARMALLOC_INVALID_OPTION);
      EXPECT_THAT(last_error(), HasSubstr(name));
    }
    setenv("FLAGS_warmalloc_strategy", "fastest", 1);
    void* block = nullptr;
    EXPECT_EQ(warmalloc_malloc(&block, 1, 0, nullptr), WARMALLOC_INVALID_OPTION);
    EXPECT_THAT(last_error(), HasSubstr("FLAGS_warmalloc_strategy"));

    set_flags({{"FLAGS_warmalloc_strategy", "auto_growth"}});
    EXPECT_EQ(allocator(3).options().memory_limit, 0U);
  });
}

TEST(ProcessFlags, AChangeAfterTheFirstAllocationIsRefused) {
  in_new_process([] {
    set_flags({{"FLAGS_warmalloc_headroom", "1GiB"}});
    c_malloc(1);
    for (const char* name : {"FLAGS_warmalloc_headroom", "FLAGS_use_auto_growth_v2", "CUDA_DEVICE_MEMORY_LIMIT"}) {
      EXPECT_EQ(warmalloc_set_flag(name, "1"), WARMALLOC_INVALID_OPTION);
      EXPECT_THAT(last_error(), AllOf(HasSubstr(name), HasSubstr("too late")));
    }
    EXPECT_EQ(warmalloc_set_flag("FLAGS_warmalloc_headroom", "1024m"), WARMALLOC_OK);
    EXPECT_EQ(allocator(1).options().headroom, 1024 * kMiB);
  });
}

TEST(ProcessFlags, ALateVariableIsNotSilentlyIgnored) {
  const auto body = [] {
    c_malloc(1);
    setenv("FLAGS_use_auto_growth_v2", "1", 1);
    EXPECT_EQ(allocator(0).options().strategy, Strategy::planned);
  };
  in_new_process(body, "FLAGS_use_auto_growth_v2 has no effect");
}

TEST(ProcessThreads, RacingFirstUsesMakeOneAllocatorPerDevice) {
  in_new_process([] {
    constexpr int kThreads = 8;
    std::latch start(kThreads);
    std::vector<std::jthread> threads;
    for (int i = 0; i < kThreads; ++i) {
      threads.emplace_back([&, i] {
        start.arrive_and_wait();
        for (int round = 0; round < 200; ++round) {
          EXPECT_EQ(warmalloc_free(c_malloc(4096, (i + round) % 4)), WARMALLOC_OK);
          if (round % 50 == 0) set_warmup(i % 2 == 0);
        }
      });
    }
    threads.clear();
    for (int device = 0; device < 4; ++device) EXPECT_EQ(stats(device).frees, kThreads * 50U);
  });
}

TEST(ProcessFork, AChildInheritsNoLockFromBusyThreads) {
  in_new_process([] {
    const std::jthread busy([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        warmalloc_free(c_malloc(4096));
        set_warmup(true);
      }
    });
    for (int round = 0; round < 30; ++round) {
      void* block = c_malloc(kMiB);
      const pid_t child = fork();
      if (child == 0) {
        alarm(60);
        _exit(warmalloc_free(block) + warmalloc_set_warmup(0) + warmalloc_empty_cache());
      }
      int status = -1;
      waitpid(child, &status, 0);
      ASSERT_EQ(status, 0);
      EXPECT_EQ(warmalloc_free(block), WARMALLOC_OK);
    }
  });
}

// Made before the allocator, and so destroyed after its exit handler has run, as the CUDA runtime is.
struct LateOwner {
  std::vector<void*> blocks;

  ~LateOwner() {
    simulator().shut_down();
    const auto calls = simulator().calls();
    for (void* block : blocks) EXPECT_EQ(warmalloc_free(block), WARMALLOC_OK);
    EXPECT_EQ(allocated(), kMiB);
    empty_cache();
    void* block = nullptr;
    EXPECT_NE(warmalloc_malloc(&block, 1024 * kMiB, 0, nullptr), WARMALLOC_OK);
    EXPECT_EQ(warmalloc_malloc(&block, 1, 1, nullptr), WARMALLOC_NO_DEVICE);
    EXPECT_EQ(simulator().calls(), calls);
    _exit(exit_status());
  }
};

TEST(ProcessExit, StaticDestructorsFreeWithoutTheDriver) {
  for (const char* strategy : {"planned", "auto_growth", "auto_growth_v2", "cuda_malloc_async"}) {
    SCOPED_TRACE(strategy);
    in_new_process([&] {
      static LateOwner owner;
      set_flags({{"FLAGS_warmalloc_strategy", strategy}});
      const Stream stream = simulator().create_stream();
      simulator().set_blocked(stream, true);
      c_malloc(kMiB);  // Never freed.
      owner.blocks = {c_malloc(64 * kMiB), c_malloc(kMiB, 0, stream)};
      simulator().launch(stream, owner.blocks[0], 64 * kMiB);
      EXPECT_EQ(warmalloc_record_stream(owner.blocks[0], stream), WARMALLOC_OK);
    });
  }
}

TEST(ProcessExit, TheTraceIsCompleted) {
  const std::string path = ::testing::TempDir() + "warmalloc-exit-" + std::to_string(getpid()) + ".csv";
  in_new_process([&] {
    set_flags({{"FLAGS_warmalloc_trace", path}});
    c_malloc(kMiB);
    warmalloc_free(c_malloc(kMiB));
  });
  const Trace trace = read_trace(path);
  unlink(path.c_str());
  EXPECT_EQ(trace.events.size(), 3U);
  EXPECT_THAT(trace.warnings, IsEmpty());
}

}  // namespace
}  // namespace warmalloc
