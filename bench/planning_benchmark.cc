// How long set_warmup(false) takes to find, pack and check a step, and how tight the packing is.
#include <cstddef>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "support.h"

namespace warmalloc::bench {
namespace {

enum class Sizes { layered, all_different };

// Activations pile up between short-lived blocks, and are then freed in reverse while gradients pile up.
void run_step(Allocator& allocator, std::size_t blocks, Sizes sizes) {
  std::mt19937_64 random(1);
  std::size_t count = 0;
  const auto allocate = [&] {
    const std::size_t extra = sizes == Sizes::layered ? (count * count % 23) * 256 * kKiB : random() % (8 * kMiB);
    ++count;
    return allocator.allocate(kMiB + extra);
  };
  std::vector<void*> activations;
  std::vector<void*> gradients;
  while (count < blocks / 2) {
    void* scratch = allocate();
    activations.push_back(allocate());
    allocator.deallocate(scratch);
  }
  for (; !activations.empty(); activations.pop_back()) {
    void* scratch = allocate();
    allocator.deallocate(activations.back());
    gradients.push_back(allocate());
    if (gradients.size() % 4 != 0) allocator.deallocate(std::exchange(gradients.back(), nullptr));
    allocator.deallocate(scratch);
  }
  for (void* gradient : gradients) allocator.deallocate(gradient);
}

void planning(benchmark::State& state, Sizes sizes) {
  const auto blocks = static_cast<std::size_t>(state.range(0));
  while (state.KeepRunning()) {
    const auto allocator = make_allocator(Strategy::planned);
    allocator->set_warmup(true);
    run_step(*allocator, blocks, sizes);
    // A step that needed no new pages would keep its addresses, and skip the packing.
    allocator->empty_cache();
    run_step(*allocator, blocks, sizes);

    const auto start = Clock::now();
    allocator->set_warmup(false);
    state.SetIterationTime(seconds_since(start));

    const std::vector<PlanInfo> plans = allocator->plans();
    if (plans.empty() || plans[0].slots.size() != blocks) return state.SkipWithError("the step was not planned whole");
    state.counters["plan/live"] =
        static_cast<double>(plans[0].size) / static_cast<double>(allocator->stats().max_allocated);
  }
}

void configure(benchmark::internal::Benchmark* benchmark) {
  benchmark->Arg(10'000)->Arg(100'000)->Iterations(1)->UseManualTime()->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(planning, layered, Sizes::layered)->Apply(configure);
BENCHMARK_CAPTURE(planning, all_different, Sizes::all_different)->Apply(configure);

}  // namespace
}  // namespace warmalloc::bench
