// A user's program for version 0.1, in C++17. It must compile and pass, unchanged, with every later version.
#include <warmalloc/replay.h>
#include <warmalloc/simulated_device.h>
#include <warmalloc/trace.h>
#include <warmalloc/warmalloc.h>

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>

#include "host_device.h"

#define CHECK(condition) check((condition), #condition, __LINE__)

namespace {

using warmalloc::Allocator;
using warmalloc::Buffer;
using warmalloc::ErrorCode;
using warmalloc::Strategy;

constexpr std::size_t kMiB = std::size_t{1} << 20;

void check(bool holds, const char* text, int line) {
  if (holds) return;
  std::fprintf(stderr, "program.cc:%d: %s is false\n", line, text);
  std::exit(1);
}

template <class Call>
ErrorCode error_of(const Call& call) {
  try {
    call();
  } catch (const warmalloc::Error& error) {
    return error.code();
  }
  return ErrorCode::ok;
}

// A block that marks each of its MiB, and finds the marks unchanged before it is freed.
class Tensor {
 public:
  Tensor(Allocator& allocator, std::size_t bytes, warmalloc::Stream stream = nullptr)
      : buffer_(allocator, bytes, stream), mark_(static_cast<char>(allocator.stats().allocations)) {
    for (std::size_t offset = 0; offset < bytes; offset += kMiB) data()[offset] = mark_;
  }
  ~Tensor() {
    for (std::size_t offset = 0; offset < buffer_.size(); offset += kMiB) CHECK(data()[offset] == mark_);
  }
  char* data() const { return static_cast<char*>(buffer_.data()); }

 private:
  Buffer buffer_;
  char mark_;
};

void step(Allocator& allocator) {
  auto first = std::make_unique<Tensor>(allocator, 12 * kMiB);
  const Tensor second(allocator, 6 * kMiB);
  const Tensor small(allocator, 1000);
  first.reset();
  const Tensor third(allocator, 20 * kMiB);
  const Tensor fourth(allocator, 4 * kMiB);
}

void train(Allocator& allocator, const HostDevice& device) {
  const Tensor weights(allocator, 16 * kMiB);
  for (int index = 1; index <= 40; ++index) {
    step(allocator);
    if (index == 3) allocator.set_warmup(false);
  }
  const warmalloc::Stats settled = allocator.stats();
  step(allocator);
  CHECK(allocator.stats().driver_calls == settled.driver_calls);
  CHECK(settled.phase != warmalloc::Phase::warmup);
  CHECK(settled.allocations == 201 && settled.frees == 200);
  CHECK(settled.requested == 16 * kMiB && settled.allocated == 16 * kMiB && settled.pending == 0);
  CHECK(settled.max_requested == 46 * kMiB + 1000 && settled.max_allocated == 46 * kMiB + 1024);
  CHECK(settled.reserved == device.used() && settled.max_reserved >= settled.max_allocated);
  CHECK(allocator.owns(weights.data()) && !allocator.owns(weights.data() + 1));

  std::size_t listed = 0;
  for (const warmalloc::ChunkInfo& chunk : allocator.chunks()) {
    for (const warmalloc::BlockInfo& block : chunk.blocks) {
      if (block.state == warmalloc::BlockState::allocated) listed += block.requested;
    }
  }
  CHECK(listed == 16 * kMiB);
}

void use_streams_and_a_pool(Allocator& allocator) {
  char handle = 0;
  const warmalloc::Stream side = &handle;
  allocator.declare_permanent_stream(side);
  {
    const Tensor batch(allocator, 8 * kMiB, side);
    const Tensor result(allocator, 8 * kMiB, side);
    allocator.record_stream(batch.data(), nullptr);
    allocator.hand_over(result.data(), nullptr);
    step(allocator);
  }

  const warmalloc::PoolId pool = allocator.create_pool();
  allocator.begin_capture(pool, side);
  char* const scratch = Tensor(allocator, 4 * kMiB, side).data();
  allocator.end_capture(pool);
  allocator.begin_capture(pool, [&](warmalloc::Stream stream) { return stream == side; });
  CHECK(Tensor(allocator, 4 * kMiB, side).data() == scratch);
  allocator.end_capture(pool);
  allocator.empty_cache();
  {
    const Tensor outside(allocator, 4 * kMiB, side);
    *scratch = static_cast<char>(~*outside.data());  // As a replay of the graph would.
  }
  allocator.release_pool(pool);
  allocator.retire_stream(side);
}

void meet_limits(Allocator& allocator) {
  allocator.empty_cache();
  CHECK(allocator.stats().reserved == 0);
  allocator.reserve(32 * kMiB);
  allocator.empty_cache();
  CHECK(allocator.stats().reserved >= 32 * kMiB && allocator.stats().reserve_floor == 32 * kMiB);
  allocator.reserve(0);

  allocator.set_limit(64 * kMiB);
  CHECK(allocator.memory_info().total == 64 * kMiB);
  Buffer cache(allocator, 40 * kMiB);
  CHECK(allocator.try_allocate(40 * kMiB) == nullptr);
  try {
    const Buffer refused(allocator, 40 * kMiB);
    CHECK(false);
  } catch (const warmalloc::OutOfMemory& error) {
    CHECK(error.details().cause == warmalloc::OutOfMemory::Cause::limit && error.details().request == 40 * kMiB);
  }
  allocator.set_out_of_memory_callback([&](const warmalloc::OutOfMemory&) {
    const bool had_one = cache.data() != nullptr;
    cache.reset();
    return had_one;
  });
  const Tensor granted(allocator, 40 * kMiB);
  allocator.set_out_of_memory_callback(nullptr);
  CHECK(cache.data() == nullptr);
  CHECK(error_of([&] { allocator.record_stream(granted.data() + 1, nullptr); }) == ErrorCode::invalid_pointer);
}

void run_on_own_device(Strategy strategy, bool has_pages) {
  std::printf("%s, %s pages\n", warmalloc::to_string(strategy), has_pages ? "with" : "without");
  std::fflush(stdout);
  const auto device = std::make_shared<HostDevice>(has_pages);
  {
    warmalloc::Options options;
    options.strategy = strategy;
    Allocator allocator(device, options);
    CHECK(&allocator.device() == device.get());
    const bool falls_back = strategy == Strategy::planned && !has_pages;
    CHECK((allocator.stats().strategy != strategy) == falls_back);
    train(allocator, *device);
    use_streams_and_a_pool(allocator);
    meet_limits(allocator);
  }
  CHECK(device->has_everything_back() && device->misuses() == 0);
}

void run_on_the_simulator() {
  warmalloc::SimulatedDevice::Config config;
  config.lagging = true;
  const auto device = std::make_shared<warmalloc::SimulatedDevice>(config);
  Allocator allocator(device, warmalloc::parse_options({{"FLAGS_gpu_memory_limit_mb", "64"}}));
  CHECK(allocator.options().memory_limit == 64 * kMiB);
  const warmalloc::Stream stream = device->create_stream();
  void* block = allocator.allocate(8 * kMiB, stream);
  device->launch(stream, block, 8 * kMiB);
  CHECK(device->is_busy(block, 8 * kMiB) && allocator.deallocate(block) && !allocator.deallocate(block));
  allocator.empty_cache();
  CHECK(device->usage().bytes == 0 && device->violations().empty());
  CHECK(device->calls(warmalloc::SimulatedDevice::Call::unmap_pages) > 0);
}

void use_the_allocator_of_the_process() {
  warmalloc::set_flags({{"FLAGS_warmalloc_device", "simulated"}});
  void* block = warmalloc::allocator().allocate(kMiB);
  warmalloc::set_warmup(false);
  CHECK(warmalloc::active_devices() == std::vector<int>{0});
  CHECK(warmalloc::allocated() == kMiB && warmalloc::max_reserved() >= kMiB && warmalloc::deallocate(block));
  warmalloc::empty_cache();
  warmalloc::reset_peak_stats();
  CHECK(warmalloc::reserved() == 0 && warmalloc::max_allocated() == 0 && warmalloc::memory_info().used == 0);
  CHECK(error_of([] { warmalloc::set_flags({{"FLAGS_warmalloc_alignment", "512"}}); }) == ErrorCode::invalid_option);
}

void replay_a_trace() {
  using Kind = warmalloc::TraceEvent::Kind;
  warmalloc::Trace trace;
  trace.events = {{8 * kMiB, 0, 0, 0, Kind::allocate}, {8 * kMiB, 0, 0, 0, Kind::free}, {0, 0, 0, 0, Kind::step}};
  trace.slots = 1;
  const warmalloc::ReplayResult result = warmalloc::replay(trace, {});
  CHECK(result.completed && result.events == 3 && result.stats.max_requested == 8 * kMiB);
  CHECK(result.steps.size() == 1 && result.steps[0].busy());

  std::istringstream nonsense("no trace\n");
  CHECK(error_of([&] { warmalloc::read_trace(nonsense); }) == ErrorCode::invalid_trace);
}

}  // namespace

int main() {
  for (const Strategy strategy : {Strategy::planned, Strategy::auto_growth, Strategy::auto_growth_v2}) {
    for (const bool has_pages : {true, false}) run_on_own_device(strategy, has_pages);
  }
  CHECK(error_of([] { run_on_own_device(Strategy::cuda_malloc_async, true); }) == ErrorCode::unsupported);
  run_on_the_simulator();
  use_the_allocator_of_the_process();
  replay_a_trace();
}
