// Host time per call, for each strategy: cache hits, splits and merges, threads, and whole traces.
#include <algorithm>
#include <filesystem>
#include <random>
#include <span>
#include <vector>

#include "support.h"
#include "warmalloc/c_api.h"
#include "warmalloc/trace.h"

namespace warmalloc::bench {
namespace {

using benchmark::Counter;

void report_time_per_call(benchmark::State& state, std::size_t calls_per_iteration) {
  const double calls = static_cast<double>(calls_per_iteration) * static_cast<double>(state.iterations());
  state.counters["per_call"] = Counter(calls, Counter::kIsRate | Counter::kInvert);
}

// Warms up on `step`, and then times it.
template <class Step>
void time_steps(benchmark::State& state, Allocator& allocator, std::size_t calls_per_step, const Step& step) {
  for (int i = 0; i < 3; ++i) step();
  allocator.set_warmup(false);
  for (int i = 0; i < 100; ++i) step();

  const Stats before = allocator.stats();
  for ([[maybe_unused]] auto iteration : state) step();
  report_time_per_call(state, calls_per_step);
  state.counters["driver_calls"] =
      Counter(static_cast<double>(allocator.stats().driver_calls - before.driver_calls), Counter::kAvgIterations);
}

void hit(benchmark::State& state, Strategy strategy, std::size_t bytes) {
  const auto allocator = make_allocator(strategy);
  time_steps(state, *allocator, 2, [&] { allocator->deallocate(allocator->allocate(bytes)); });
}

// Cuts one cached chunk into blocks, then frees them in a shuffled order, so that they merge left, right and both ways.
void split_and_merge(benchmark::State& state, Strategy strategy, std::size_t unit) {
  constexpr std::size_t kBlocks = 256;
  std::mt19937 random(1);
  std::vector<void*> blocks(kBlocks);
  std::vector<std::size_t> sizes;
  std::vector<void**> free_order;
  for (void*& block : blocks) {
    sizes.push_back((1 + random() % 16) * unit);
    free_order.push_back(&block);
  }
  std::shuffle(free_order.begin(), free_order.end(), random);

  const auto allocator = make_allocator(strategy);
  allocator->set_warmup(false);  // In warmup auto_growth_v2 does not split.
  allocator->deallocate(allocator->allocate(kBlocks * 16 * unit));
  time_steps(state, *allocator, 2 * kBlocks, [&] {
    for (std::size_t i = 0; i < kBlocks; ++i) blocks[i] = allocator->allocate(sizes[i]);
    for (void** block : free_order) allocator->deallocate(*block);
  });
}

// All threads share one allocator and one stream. The time per call is wall time over the calls of all of them.
void threads(benchmark::State& state, Strategy strategy) {
  static std::unique_ptr<Allocator> allocator;
  if (state.thread_index() == 0) {
    allocator = make_allocator(strategy);
    allocator->set_warmup(false);
  }
  std::array<void*, 8> blocks{};
  for ([[maybe_unused]] auto iteration : state) {  // The threads start and end this loop together.
    for (std::size_t i = 0; i < blocks.size(); ++i) blocks[i] = allocator->allocate((i + 1) * 4 * kKiB);
    for (void* block : blocks) allocator->deallocate(block);
  }
  report_time_per_call(state, 2 * blocks.size());
  if (state.thread_index() == 0) allocator.reset();
}

// Returns how many calls it made. Streams are named by their number, which the simulator accepts as a handle.
std::size_t play(std::span<const TraceEvent> events, Allocator& allocator, std::vector<void*>& blocks) {
  std::size_t calls = 0;
  for (const TraceEvent& event : events) {
    auto* stream = reinterpret_cast<Stream>(std::uintptr_t{event.stream} << 12);
    switch (event.kind) {
      case TraceEvent::Kind::allocate: blocks[event.slot] = allocator.allocate(event.bytes, stream); break;
      case TraceEvent::Kind::free: allocator.deallocate(blocks[event.slot]); break;
      case TraceEvent::Kind::use: allocator.record_stream(blocks[event.slot], stream); break;
      case TraceEvent::Kind::warmup_on: allocator.set_warmup(true); break;
      case TraceEvent::Kind::warmup_off: allocator.set_warmup(false); break;
      case TraceEvent::Kind::empty_cache: allocator.empty_cache(event.bytes); break;
      default: continue;
    }
    ++calls;
  }
  return calls;
}

// Times a whole trace on a new allocator, growth and planning included, or only its last step.
void trace(benchmark::State& state, Strategy strategy, const std::string& path, bool last_step_only) {
  const Trace trace = read_trace(path);
  const std::span events = trace.events;
  std::vector<std::size_t> step_ends;
  for (std::size_t i = 0; i < events.size(); ++i) {
    if (events[i].kind == TraceEvent::Kind::step) step_ends.push_back(i);
  }
  if (step_ends.size() < 2) return state.SkipWithError("the trace has fewer than two steps");
  const std::size_t begin = last_step_only ? step_ends[step_ends.size() - 2] : 0;
  const std::size_t end = last_step_only ? step_ends.back() : events.size();

  std::vector<void*> blocks(trace.slots);
  std::size_t calls = 0;
  for ([[maybe_unused]] auto iteration : state) {
    const auto allocator = make_allocator(strategy);
    for (std::uintptr_t number = 1; number < trace.streams; ++number) {
      allocator->declare_permanent_stream(reinterpret_cast<Stream>(number << 12));
    }
    play(events.first(begin), *allocator, blocks);
    const auto start = Clock::now();
    calls = play(events.subspan(begin, end - begin), *allocator, blocks);
    state.SetIterationTime(seconds_since(start));
  }
  report_time_per_call(state, calls);
}

// The process-wide allocator has one strategy, which the environment may choose.
void hit_through_c(benchmark::State& state) {
  set_flags({{"FLAGS_warmalloc_device", "simulated"}});
  state.SetLabel(to_string(allocator().stats().strategy));
  time_steps(state, allocator(), 2, [&] {
    void* block = nullptr;
    if (warmalloc_malloc(&block, 4 * kKiB, 0, nullptr) != 0) state.SkipWithError(warmalloc_last_error());
    warmalloc_free(block);
  });
}
BENCHMARK(hit_through_c);

void add_benchmarks(Strategy strategy) {
  add("hit/4KiB", strategy, hit, 4 * kKiB);
  add("hit/64MiB", strategy, hit, 64 * kMiB);
  add("split_and_merge/small", strategy, split_and_merge, kKiB);
  add("split_and_merge/large", strategy, split_and_merge, kMiB);
  add("threads", strategy, threads)->ThreadRange(1, 8)->UseRealTime();
  for (const auto& file : std::filesystem::recursive_directory_iterator(traces_folder())) {
    if (file.path().extension() != ".gz") continue;
    for (const bool last_step_only : {false, true}) {
      const std::string name = (last_step_only ? "last_step/" : "whole_trace/") + file.path().stem().stem().string();
      add(name, strategy, trace, file.path().string(), last_step_only)
          ->UseManualTime()
          ->Iterations(10)
          ->Unit(benchmark::kMicrosecond);
    }
  }
}

}  // namespace
}  // namespace warmalloc::bench

int main(int argc, char** argv) {
  for (const auto strategy : warmalloc::bench::kStrategies) warmalloc::bench::add_benchmarks(strategy);
  return warmalloc::bench::run_benchmarks(argc, argv);
}
