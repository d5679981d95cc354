// Reading and replaying a trace must take time in proportion to its length.
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <limits>
#include <stdexcept>
#include <utility>
#include <vector>

#include "support.h"
#include "warmalloc/replay.h"

namespace warmalloc::bench {
namespace {

using Kind = TraceEvent::Kind;

// A real model's trace, with its last step run again until there are enough events.
class LongTraceFile {
 public:
  explicit LongTraceFile(std::size_t events)
      : path_(std::filesystem::temp_directory_path() /
              ("warmalloc-" + std::to_string(getpid()) + "-" + std::to_string(events) + ".csv")) {
    const Trace model = read_trace(traces_folder() / "repeating/llama_1b_checkpointed.csv.gz");
    const auto before_last_step = std::find_if(model.events.rbegin() + 1, model.events.rend(),
                                               [](const TraceEvent& event) { return event.kind == Kind::step; });
    std::ofstream file(path_);
    file << "event,id,bytes,stream\n";
    // A slot may be taken at one end of a step and free at the other, so each holds the id of its block or 0.
    std::vector<std::size_t> ids(model.slots);
    std::size_t written = 0;
    for (auto event = model.events.begin(); written < events; ++event) {
      if (event == model.events.end()) event = before_last_step.base();
      std::size_t& id = ids[event->slot];
      if (event->kind == Kind::step) {
        file << "step,,,\n";
        ++written;
      } else if (event->kind != Kind::warmup_off && id != 0) {
        file << "free," << std::exchange(id, 0) << ",,\n";
        ++written;
      }
      if (event->kind == Kind::allocate) file << "alloc," << (id = ++written) << ',' << event->bytes << ",0\n";
    }
  }
  LongTraceFile(const LongTraceFile&) = delete;
  LongTraceFile& operator=(const LongTraceFile&) = delete;
  ~LongTraceFile() {
    std::error_code ignored;
    std::filesystem::remove(path_, ignored);
  }

  double seconds_to_read_and_replay(Strategy strategy) const {
    const std::clock_t start = std::clock();
    const ReplayResult result = replay(read_trace(path_), {.strategy = strategy, .log_level = LogLevel::error});
    if (!result.completed) throw std::runtime_error(result.out_of_memory);
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  }

 private:
  std::filesystem::path path_;
};

// `ratio` is the best processor time for 10 million events over the best for 1 million. The target is at most 12.
// The short trace is timed ten runs at a time, since a single one would catch the machine's quiet moments.
void ten_times_the_events(benchmark::State& state, Strategy strategy) {
  static const LongTraceFile million(1'000'000);
  static const LongTraceFile ten_million(10'000'000);
  double shorter = std::numeric_limits<double>::infinity();
  double longer = shorter;
  for ([[maybe_unused]] auto round : state) {
    double ten_runs = 0;
    for (int run = 0; run < 10; ++run) ten_runs += million.seconds_to_read_and_replay(strategy);
    shorter = std::min(shorter, ten_runs / 10);
    longer = std::min(longer, ten_million.seconds_to_read_and_replay(strategy));
  }
  state.counters["seconds_1M"] = shorter;
  state.counters["seconds_10M"] = longer;
  state.counters["ratio"] = longer / shorter;
}

}  // namespace
}  // namespace warmalloc::bench

// NOLINTBEGIN(clang-analyzer-cplusplus.NewDeleteLeaks): the registry owns the benchmarks.
int main(int argc, char** argv) {
  using warmalloc::bench::add;
  for (const warmalloc::Strategy strategy : warmalloc::bench::kStrategies) {
    add("read_and_replay", strategy, warmalloc::bench::ten_times_the_events)->Iterations(3)->Unit(benchmark::kSecond);
  }
  return warmalloc::bench::run_benchmarks(argc, argv);
}
// NOLINTEND(clang-analyzer-cplusplus.NewDeleteLeaks)
