// A long job with noise, on the simulator. Each counter is the last tenth of the run ÷ the second tenth: 1 is flat.
#include <benchmark/benchmark.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <ctime>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "warmalloc/allocator.h"
#include "warmalloc/simulated_device.h"

namespace warmalloc {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20U;
constexpr std::size_t kSteps = 100'000;
constexpr int kWindows = 10;

// Twelve layers, forward and backward, with a batch that a second stream fetches.
class NoisyJob {
 public:
  NoisyJob(SimulatedDevice& device, Allocator& allocator)
      : device_(device), allocator_(allocator), loader_(device.create_stream()) {}

  void step() {
    if (++steps_ == 4) allocator_.set_warmup(false);
    if (steps_ % 2500 == 0) batch_ = 2 + steps_ / 2500 % 4;
    train(one_in(200) ? 1 + random_() % batch_ : batch_);
    if (one_in(10)) linger(allocator_.allocate(1 + random_() % 4096));
    if (one_in(100)) evaluate();
    // The others keep a destroyed stream's chunks until they run short, which here they never would.
    if (steps_ % 5000 == 0 && allocator_.options().strategy != Strategy::planned) allocator_.empty_cache();
    if (steps_ % 2 == 0) device_.finish_all();
  }

 private:
  bool one_in(unsigned odds) { return random_() % odds == 0; }

  void train(std::size_t batch) {
    void* input = allocator_.allocate(batch * kMiB, loader_);
    allocator_.record_stream(input, nullptr);
    std::array<void*, 12> activations{};
    for (void*& activation : activations) {
      void* scores = allocator_.allocate(batch * 3 * kMiB);
      activation = allocator_.allocate(batch * (kMiB + 70'000));
      allocator_.deallocate(allocator_.allocate(2048));
      allocator_.deallocate(scores);
    }
    std::ranges::reverse(activations);
    for (void* activation : activations) {
      allocator_.deallocate(allocator_.allocate(batch * 2 * kMiB));
      if (one_in(1000)) {
        linger(activation);
      } else {
        allocator_.deallocate(activation);
      }
    }
    allocator_.deallocate(input);
  }

  // On a stream of its own each time, with sizes that never repeat.
  void evaluate() {
    Stream stream = device_.create_stream();
    for (int layer = 0; layer < 4; ++layer) {
      allocator_.deallocate(allocator_.allocate(kMiB + random_() % (8 * kMiB), stream));
    }
    device_.destroy_stream(stream);
  }

  // The block is freed some random time later, as by a garbage collector.
  void linger(void* block) { allocator_.deallocate(std::exchange(lingering_[random_() % lingering_.size()], block)); }

  SimulatedDevice& device_;
  Allocator& allocator_;
  Stream loader_;
  std::mt19937 random_;
  std::size_t steps_ = 0;
  std::size_t batch_ = 2;
  std::array<void*, 8> lingering_{};
};

// Peaks over a window of steps, and its time.
struct Window {
  std::size_t heap = 0;  // The simulator's books are in it too.
  std::size_t reserved = 0;
  std::size_t addresses = 0;
  std::size_t events = 0;
  std::clock_t time = 0;
};

Window run_window(NoisyJob& job, const SimulatedDevice& device, std::size_t steps) {
  Window window;
  const std::clock_t start = std::clock();
  for (std::size_t step = 0; step < steps; ++step) {
    job.step();
    const SimulatedDevice::Usage usage = device.usage();
    window.reserved = std::max(window.reserved, usage.bytes);
    window.addresses = std::max(window.addresses, usage.address_bytes);
    window.events = std::max(window.events, usage.fences);
    if (step % 100 != 0) continue;
    const struct mallinfo2 heap = mallinfo2();
    window.heap = std::max(window.heap, heap.uordblks + heap.hblkhd);
  }
  window.time = std::clock() - start;
  return window;
}

void soak(benchmark::State& state, Strategy strategy) {
  const auto device = std::make_shared<SimulatedDevice>(SimulatedDevice::Config{.lagging = true});
  Allocator allocator(device, {.strategy = strategy});
  NoisyJob job(*device, allocator);
  std::vector<Window> windows;
  const auto steps = state.max_iterations / kWindows;
  while (state.KeepRunningBatch(steps)) windows.push_back(run_window(job, *device, steps));

  const auto growth = [&](auto Window::*figure) {
    return static_cast<double>(windows.back().*figure) / static_cast<double>(windows[1].*figure);
  };
  state.counters["host_memory"] = growth(&Window::heap);
  state.counters["reserved"] = growth(&Window::reserved);
  state.counters["address_space"] = growth(&Window::addresses);
  state.counters["events"] = growth(&Window::events);
  state.counters["time_per_step"] = growth(&Window::time);
  if (!device->violations().empty()) state.SkipWithError(device->violations().front().c_str());
}

BENCHMARK_CAPTURE(soak, planned, Strategy::planned)->Iterations(kSteps);
// A stream with one request a step takes more than 100,000 steps to fill its history.
BENCHMARK_CAPTURE(soak, planned, Strategy::planned)->Iterations(10 * kSteps);
BENCHMARK_CAPTURE(soak, auto_growth, Strategy::auto_growth)->Iterations(kSteps);
BENCHMARK_CAPTURE(soak, auto_growth_v2, Strategy::auto_growth_v2)->Iterations(kSteps);
BENCHMARK_CAPTURE(soak, cuda_malloc_async, Strategy::cuda_malloc_async)->Iterations(kSteps);

}  // namespace
}  // namespace warmalloc
