// What the allocator's benchmarks share.
#pragma once

#include <benchmark/benchmark.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>

#include "warmalloc/simulated_device.h"
#include "warmalloc/warmalloc.h"

namespace warmalloc::bench {

inline constexpr std::size_t kKiB = std::size_t{1} << 10;
inline constexpr std::size_t kMiB = std::size_t{1} << 20;

inline constexpr std::array kStrategies = {Strategy::planned, Strategy::auto_growth, Strategy::auto_growth_v2,
                                           Strategy::cuda_malloc_async};

// The variable serves programs that were built on another machine.
inline std::filesystem::path traces_folder() {
  const char* folder = std::getenv("WARMALLOC_TRACES_DIR");
  return folder != nullptr ? folder : WARMALLOC_TRACES_DIR;
}

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// On the simulator, so times for cuda_malloc_async, which calls the device every time, say nothing about a GPU.
inline std::unique_ptr<Allocator> make_allocator(Strategy strategy) {
  const auto device = std::make_shared<SimulatedDevice>(SimulatedDevice::Config{.capacity = std::size_t{1} << 40});
  return std::make_unique<Allocator>(device, Options{.strategy = strategy, .log_level = LogLevel::error});
}

template <class Function, class... Arguments>
auto* add(const std::string& name, Strategy strategy, Function function, const Arguments&... arguments) {
  return benchmark::RegisterBenchmark((name + "/" + to_string(strategy)).c_str(), function, strategy, arguments...);
}

inline int run_benchmarks(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::AddCustomContext("device", "simulated");
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
}

}  // namespace warmalloc::bench
