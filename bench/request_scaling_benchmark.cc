// Ten times the holes, or ten times the streams, must take about ten times as long, and not a hundred.
#include <algorithm>
#include <ctime>
#include <limits>
#include <vector>

#include "support.h"

namespace warmalloc::bench {
namespace {

using Job = void (*)(Allocator&, SimulatedDevice&, std::size_t);

// Then as many requests that fit none of them.
void holes(Allocator& allocator, SimulatedDevice& /*device*/, std::size_t count) {
  std::vector<void*> gaps;
  for (std::size_t index = 0; index < count; ++index) {
    benchmark::DoNotOptimize(allocator.allocate(2 * kMiB));
    gaps.push_back(allocator.allocate(4 * kMiB));
  }
  for (void* gap : gaps) allocator.deallocate(gap);
  for (std::size_t index = 0; index < count; ++index) benchmark::DoNotOptimize(allocator.allocate(6 * kMiB));
}

void streams(Allocator& allocator, SimulatedDevice& device, std::size_t count) {
  std::vector<Stream> all(count / 4);
  for (Stream& stream : all) allocator.declare_permanent_stream(stream = device.create_stream());
  for (int round = 0; round < 4; ++round) {
    for (Stream stream : all) {
      void* large = allocator.allocate(4 * kMiB, stream);
      allocator.deallocate(allocator.allocate(4 * kKiB, stream));
      allocator.deallocate(large);
    }
  }
}

double best_seconds(Strategy strategy, Job job, std::size_t count) {
  double best = std::numeric_limits<double>::max();
  for (int run = 0; run < 3; ++run) {
    const auto device = std::make_shared<SimulatedDevice>(SimulatedDevice::Config{.capacity = std::size_t{1} << 40});
    Allocator allocator(device, {.strategy = strategy, .log_level = LogLevel::error});
    const std::clock_t start = std::clock();
    job(allocator, *device, count);
    best = std::min(best, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  return best;
}

// `ratio` is of processor time. The target is at most about 12.
void ten_times(benchmark::State& state, Strategy strategy, Job job) {
  for ([[maybe_unused]] auto iteration : state) {
    state.counters["ratio"] = best_seconds(strategy, job, 30'000) / best_seconds(strategy, job, 3'000);
  }
}

}  // namespace
}  // namespace warmalloc::bench

int main(int argc, char** argv) {
  using warmalloc::Strategy;
  namespace bench = warmalloc::bench;
  for (const Strategy strategy : {Strategy::planned, Strategy::auto_growth}) {
    bench::add("ten_times_the_holes", strategy, bench::ten_times, bench::holes)
        ->Iterations(1)
        ->Unit(benchmark::kSecond);
    bench::add("ten_times_the_streams", strategy, bench::ten_times, bench::streams)
        ->Iterations(1)
        ->Unit(benchmark::kSecond);
  }
  return bench::run_benchmarks(argc, argv);
}
