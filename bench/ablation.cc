// Switches each of `planned`'s heuristics off in turn, and prints what gets worse most. Fails if nothing does.
#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <iterator>
#include <string>
#include <tuple>
#include <vector>

#include "ablation_jobs.h"
#include "absl/strings/str_format.h"
#include "planning/tuning.h"
#include "warmalloc/replay.h"

namespace warmalloc::bench {
namespace {

using internal::default_tuning;
using internal::kMiB;

struct Run {
  std::string name;
  const Trace* trace = nullptr;
  ReplaySettings settings;
};

struct Finding {
  double severity = 0;  // 1 is the least that counts.
  std::string text;
};

ReplayResult measure(const Run& run) { return replay(*run.trace, {.log_level = LogLevel::off}, run.settings); }

double planned_share(const Stats& stats) {
  return static_cast<double>(stats.planned_requests) /
         static_cast<double>(std::max<std::uint64_t>(stats.large_requests, 1));
}

Finding compare(const ReplayResult& with, const ReplayResult& without) {
  if (!with.completed) return {};
  if (!without.completed) return {1000, "runs out of memory"};
  const auto live = static_cast<double>(with.stats.max_requested);
  const auto peak = [&](const ReplayResult& it) { return static_cast<double>(it.peak_reserved) / live; };
  const auto busy = [](const ReplayResult& it) { return static_cast<double>(it.busy_steps); };
  const std::vector<Finding> findings = {
      {(peak(without) - peak(with)) / std::max(0.003, 32 * kMiB / live),
       absl::StrFormat("peak %.3f to %.3f times live", peak(with), peak(without))},
      {(without.work.seconds - with.work.seconds) / std::max(0.02, with.work.seconds / 6),
       absl::StrFormat("driver %.0f to %.0f ms", 1000 * with.work.seconds, 1000 * without.work.seconds)},
      {(busy(without) - busy(with)) / std::max(with.busy_steps == 0 ? 1.0 : 3.0, busy(with) / 3),
       absl::StrFormat("busy steps %d to %d", with.busy_steps, without.busy_steps)},
      {(planned_share(with.stats) - planned_share(without.stats)) / 0.08,
       absl::StrFormat("%.0f%% to %.0f%% served from a plan", 100 * planned_share(with.stats),
                       100 * planned_share(without.stats))}};
  return *std::ranges::max_element(findings, {}, &Finding::severity);
}

// Each job runs as under `warmalloc run`, then with its call of set_warmup, and then on a device that barely holds it.
std::vector<Run> runs_of(const std::vector<Job>& jobs) {
  std::vector<Run> runs;
  for (const Job& job : jobs) {
    const ReplaySettings untold{.lag = job.lag, .call_set_warmup = false};
    runs.push_back({job.name, &job.trace, untold});
    ReplaySettings tight = untold;
    const std::size_t live = measure(runs.back()).stats.max_requested;
    tight.capacity = internal::round_down(live + live / 50 + 48 * kMiB, 2 * kMiB);
    runs.push_back({job.name + ", told", &job.trace, {.lag = untold.lag}});
    runs.push_back({job.name + ", tight", &job.trace, tight});
  }
  return runs;
}

int ablate() {
  std::vector<Job> jobs = generated_jobs();
  for (const auto& file : std::filesystem::recursive_directory_iterator(WARMALLOC_TRACES_DIR)) {
    if (file.path().extension() == ".gz") jobs.push_back({file.path().stem().stem(), read_trace(file.path())});
  }
  std::ranges::sort(jobs, {}, &Job::name);
  const std::vector<Run> runs = runs_of(jobs);
  std::vector<ReplayResult> baseline;
  std::ranges::transform(runs, std::back_inserter(baseline), measure);

  int unearned = 0;
  const auto report = [&](const char* name) {
    Finding worst;
    std::string where;
    std::size_t worse = 0;
    std::size_t better = 0;
    for (std::size_t index = 0; index < runs.size(); ++index) {
      const ReplayResult without = measure(runs[index]);
      const Finding finding = compare(baseline[index], without);
      worse += finding.severity >= 1 ? 1 : 0;
      better += finding.severity < 1 && compare(without, baseline[index]).severity >= 1 ? 1 : 0;
      if (finding.severity > worst.severity) std::tie(worst, where) = std::tuple(finding, runs[index].name);
    }
    absl::PrintF("| `%s` | %d | %d | %s |\n", name, worse, better, worse > 0 ? where + ": " + worst.text : "NOTHING");
    std::fflush(stdout);
    unearned += worse == 0 ? 1 : 0;
    default_tuning = {};
  };
  absl::PrintF("| Switched off | Worse, of %d runs | Better | The worst |\n|---|--:|--:|---|\n", runs.size());
#define WARMALLOC_ABLATE(type, name, value, off, reason) \
  default_tuning.name = off;                             \
  report(#name);
  WARMALLOC_TUNING_TABLE(WARMALLOC_ABLATE)
#undef WARMALLOC_ABLATE
  return unearned == 0 ? 0 : 1;
}

}  // namespace
}  // namespace warmalloc::bench

int main() { return warmalloc::bench::ablate(); }
