// warmalloc-selftest. Like every front end, it uses the public interface alone.
#include <getopt.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <optional>
#include <string_view>
#include <vector>

#include "checks.h"
#include "costs.h"
#include "runtime.h"

namespace warmalloc::selftest {
namespace {

constexpr int kFailed = 1;
constexpr int kCouldNotRun = 2;

constexpr const char* kUsage = R"(Usage: warmalloc-selftest [--device N] [--strategy NAME]...
Checks warmalloc on a GPU with data that the GPU writes and reads back, and measures what calls cost there.
It needs about 200 MiB of the GPU's memory besides a context, and ignores FLAGS_ variables.

  --device N       the GPU, as CUDA numbers them (default: 0)
  --strategy NAME  planned, auto_growth, auto_growth_v2 or cuda_malloc_async (default: all)

Exit status: 0 if every check passed, 1 if one failed, 2 if none could run.
)";

struct Arguments {
  int device = 0;
  std::vector<Strategy> strategies;
};

struct Tally {
  int passed = 0;
  int failed = 0;
  int skipped = 0;
};

int parse_device(std::string_view text) {
  int device = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), device);
  require(error == std::errc{} && end == text.end() && device >= 0,
          "--device takes a number from 0, not '" + std::string(text) + "'");
  return device;
}

Strategy parse_strategy(std::string_view text) {
  const auto* found = std::find_if(kStrategies.begin(), kStrategies.end(),
                                   [&](Strategy strategy) { return text == to_string(strategy); });
  require(found != kStrategies.end(), "there is no strategy '" + std::string(text) + "'; see --help");
  return *found;
}

// Empty if help was asked for.
std::optional<Arguments> parse_arguments(int count, char** words) {
  constexpr std::array<option, 4> kOptions = {{{"device", required_argument, nullptr, 'd'},
                                               {"strategy", required_argument, nullptr, 's'},
                                               {"help", no_argument, nullptr, 'h'},
                                               {}}};
  Arguments arguments;
  for (int found = 0; (found = getopt_long(count, words, "h", kOptions.data(), nullptr)) != -1;) {
    switch (found) {
      case 'd': arguments.device = parse_device(optarg); break;
      case 's': arguments.strategies.push_back(parse_strategy(optarg)); break;
      case 'h': return std::nullopt;
      default: throw std::runtime_error("see --help");
    }
  }
  if (optind != count) throw std::runtime_error(std::string("unexpected argument '") + words[optind] + "'; see --help");
  if (arguments.strategies.empty()) arguments.strategies.assign(kStrategies.begin(), kStrategies.end());
  return arguments;
}

void print_header(const DeviceInfo& info) {
  int driver = 0;
  int runtime = 0;
  require(cudaDriverGetVersion(&driver), "read the driver's version");
  require(cudaRuntimeGetVersion(&runtime), "read the runtime's version");
  std::printf("GPU %d: %s, %zu MiB, driver for CUDA %d.%d, runtime %d.%d\n\n", info.ordinal, info.name.c_str(),
              info.total_memory >> 20U, driver / 1000, driver % 1000 / 10, runtime / 1000, runtime % 1000 / 10);
}

void report(Tally& tally, const char* group, const char* name, const Outcome& outcome) {
  const char* word = "pass";
  switch (outcome.verdict) {
    case Outcome::Verdict::pass: ++tally.passed; break;
    case Outcome::Verdict::fail:
      ++tally.failed;
      word = "FAIL";
      break;
    case Outcome::Verdict::skip:
      ++tally.skipped;
      word = "skip";
      break;
  }
  std::printf("%s  %-17s  %s%s%s\n", word, group, name, outcome.reason.empty() ? "" : ": ", outcome.reason.c_str());
  std::fflush(stdout);
}

void print_costs(const std::shared_ptr<Device>& device, const std::vector<Strategy>& strategies) {
  std::printf("\n%-40s %12s\n", "Driver call (2 MiB, median)", "microseconds");
  for (const Cost& cost : measure_driver_calls(*device)) {
    std::printf("%-40s %12.2f\n", cost.name.c_str(), cost.microseconds);
  }
  const std::vector<Cost> costs = measure_allocators(device, strategies);
  std::printf("\n%-40s %12s %20s\n", "Allocation and free (mean)", "microseconds", "cudaMalloc / this");
  for (const Cost& cost : costs) {
    std::printf("%-40s %12.3f %20.1f\n", cost.name.c_str(), cost.microseconds,
                costs.front().microseconds / cost.microseconds);
  }
}

int run(const Arguments& arguments) {
  const std::shared_ptr<Device> device = open_cuda_device(arguments.device);
  require(cudaSetDevice(arguments.device), "select the GPU");
  print_header(device->info());

  Tally tally;
  for (const Strategy strategy : arguments.strategies) {
    for (const Check& check : all_checks()) {
      if (!check.applies_to(strategy)) continue;
      report(tally, to_string(strategy), check.name, run_check(check, device, strategy, Workload{}));
    }
  }
  // Times from a GPU that failed, or from something that only poses as one, would mislead.
  if (tally.failed == 0) {
    try {
      print_costs(device, arguments.strategies);
    } catch (const std::exception& error) {
      report(tally, "costs", "measuring", {Outcome::Verdict::fail, error.what()});
    }
  }
  std::printf("\n%d passed, %d failed, %d skipped\n", tally.passed, tally.failed, tally.skipped);
  if (tally.failed > 0) return kFailed;
  return tally.passed > 0 ? 0 : kCouldNotRun;
}

int parse_and_run(int count, char** words) {
  try {
    if (const std::optional<Arguments> arguments = parse_arguments(count, words)) return run(*arguments);
    std::fputs(kUsage, stdout);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "warmalloc-selftest: %s\n", error.what());
    return kCouldNotRun;
  }
}

}  // namespace
}  // namespace warmalloc::selftest

int main(int argc, char** argv) { return warmalloc::selftest::parse_and_run(argc, argv); }
