// How the time per call grows with the number of live blocks: `ratio` is that at 1,000,000 over that at 10,000.
#include <algorithm>
#include <cstdint>
#include <ctime>
#include <random>
#include <vector>

#include "support.h"

namespace warmalloc::bench {
namespace {

constexpr std::size_t kFew = 10'000;
constexpr std::size_t kMany = 1'000'000;
constexpr std::size_t kWorkingSet = 256;
constexpr std::size_t kReplacementsPerRound = 100'000;

// A constant number of live blocks, 256 B to 64 KiB, in which victims are replaced by blocks of other sizes.
class Population {
 public:
  // Victims come from `candidates` of the `live` blocks, spread evenly among the rest.
  Population(Strategy strategy, std::size_t live, std::size_t candidates)
      : allocator_(make_allocator(strategy)), candidates_(candidates), stride_(live / candidates) {
    allocator_->set_warmup(false);
    blocks_.resize(live);
    for (void*& block : blocks_) block = allocator_->allocate(random_size());
    // Until each candidate has been replaced about twice, the free lists are not what they will stay.
    for (std::size_t done = 0; done < 2 * candidates; done += kReplacementsPerRound) time_a_round();
  }

  // Gives nanoseconds of processor time per call, which other processes disturb less than wall time.
  double time_a_round() {
    constexpr std::size_t kLookAhead = 4;
    std::vector<Replacement> round(kReplacementsPerRound + kLookAhead);
    for (Replacement& next : round) next = {&blocks_[random_() % candidates_ * stride_], random_size()};

    const std::clock_t start = std::clock();
    for (std::size_t i = 0; i < kReplacementsPerRound; ++i) {
      __builtin_prefetch(round[i + kLookAhead].victim);  // A miss on this program's own list is not the allocator's.
      allocator_->deallocate(*round[i].victim);
      *round[i].victim = allocator_->allocate(round[i].bytes);
    }
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC * 1e9 / (2 * kReplacementsPerRound);
  }

 private:
  struct Replacement {
    void** victim = nullptr;
    std::size_t bytes = 0;
  };

  std::size_t random_size() { return (1 + random_() % 256) * 256; }

  std::unique_ptr<Allocator> allocator_;
  std::size_t candidates_;
  std::size_t stride_;
  std::vector<void*> blocks_;
  std::mt19937 random_{1};
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// The two populations take turns, so that both see the same machine.
void compare(benchmark::State& state, Strategy strategy, bool is_uniform) {
  Population few(strategy, kFew, is_uniform ? kFew : kWorkingSet);
  Population many(strategy, kMany, is_uniform ? kMany : kWorkingSet);
  std::vector<double> few_times;
  std::vector<double> many_times;
  for ([[maybe_unused]] auto iteration : state) {
    few_times.push_back(few.time_a_round());
    many_times.push_back(many.time_a_round());
  }
  state.counters["ns_at_10k"] = median(few_times);
  state.counters["ns_at_1M"] = median(many_times);
  state.counters["ratio"] = median(many_times) / median(few_times);
}

}  // namespace
}  // namespace warmalloc::bench

int main(int argc, char** argv) {
  using warmalloc::bench::add;
  using warmalloc::bench::compare;
  for (const auto strategy : warmalloc::bench::kStrategies) {
    if (strategy == warmalloc::Strategy::cuda_malloc_async) continue;  // It would time the simulator's pool.
    add("working_set", strategy, compare, false)->Iterations(11)->Unit(benchmark::kMillisecond);
    add("uniform_victims", strategy, compare, true)->Iterations(11)->Unit(benchmark::kMillisecond);
  }
  return warmalloc::bench::run_benchmarks(argc, argv);
}
