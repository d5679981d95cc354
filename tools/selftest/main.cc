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
#include "driver_checks.h"
#include "prices.h"
#include "printer.h"
#include "runtime.h"

namespace warmalloc::selftest {
namespace {

constexpr int kFailed = 1;
constexpr int kCouldNotRun = 2;

constexpr const char* kUsage =
    R"(Usage: warmalloc-selftest [--device N] [--strategy NAME]... [--only PART]... [--thorough] [--json]
Checks warmalloc on a GPU with data that the GPU writes and reads back, and measures what calls cost there.
It needs about 200 MiB of the GPU's memory besides a context, and ignores FLAGS_ variables.

  --device N       the GPU, as CUDA numbers them (default: 0)
  --strategy NAME  planned, auto_growth, auto_growth_v2 or cuda_malloc_async (default: all)
  --only PART      gpu (just its name), strategies, driver (what warmalloc assumes of it) or costs (default: all)
  --thorough       price every size up to 1 GiB, and thousands of live handles; takes up to half the free memory
  --json           print one JSON object on each line

Exit status: 0 if every check passed, 1 if one failed, 2 if none could run.
)";

constexpr std::array<std::string_view, 4> kParts = {"gpu", "strategies", "driver", "costs"};

struct Arguments {
  int device = 0;
  std::vector<Strategy> strategies;
  std::vector<std::string_view> parts;
  bool thorough = false;
  bool json = false;

  bool wants(std::string_view part) const { return parts.empty() || std::count(parts.begin(), parts.end(), part) > 0; }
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

std::string_view parse_part(std::string_view text) {
  require(std::count(kParts.begin(), kParts.end(), text) > 0,
          "there is no part '" + std::string(text) + "'; see --help");
  return text;
}

// Empty if help was asked for.
std::optional<Arguments> parse_arguments(int count, char** words) {
  constexpr std::array<option, 7> kOptions = {{{"device", required_argument, nullptr, 'd'},
                                               {"strategy", required_argument, nullptr, 's'},
                                               {"only", required_argument, nullptr, 'o'},
                                               {"thorough", no_argument, nullptr, 't'},
                                               {"json", no_argument, nullptr, 'j'},
                                               {"help", no_argument, nullptr, 'h'},
                                               {}}};
  Arguments arguments;
  for (int found = 0; (found = getopt_long(count, words, "h", kOptions.data(), nullptr)) != -1;) {
    switch (found) {
      case 'd': arguments.device = parse_device(optarg); break;
      case 's': arguments.strategies.push_back(parse_strategy(optarg)); break;
      case 'o': arguments.parts.push_back(parse_part(optarg)); break;
      case 't': arguments.thorough = true; break;
      case 'j': arguments.json = true; break;
      case 'h': return std::nullopt;
      default: throw std::runtime_error("see --help");
    }
  }
  if (optind != count) throw std::runtime_error(std::string("unexpected argument '") + words[optind] + "'; see --help");
  if (arguments.strategies.empty()) arguments.strategies.assign(kStrategies.begin(), kStrategies.end());
  return arguments;
}

// One that fails does not cost us the others.
template <class Measure>
void measure(Printer& printer, const char* name, const Measure& body) {
  try {
    body();
  } catch (const std::exception& error) {
    printer.check("costs", name, {Outcome::Verdict::fail, error.what()});
  }
}

int run(const Arguments& arguments) {
  const std::shared_ptr<Device> device = open_cuda_device(arguments.device);
  require(cudaSetDevice(arguments.device), "select the GPU");
  Spinner spinner;
  const Gpu gpu{*device, spinner};
  Printer printer(arguments.json);
  printer.gpu(device->info(), /*is_standin=*/!spinner.kernels_run() && spinner.failure().empty());
  if (!spinner.failure().empty()) printer.check("driver", "a kernel", {Outcome::Verdict::fail, spinner.failure()});

  for (const Strategy strategy : arguments.strategies) {
    for (const Check& check : all_checks()) {
      if (!arguments.wants("strategies") || !check.applies_to(strategy)) continue;
      printer.check(to_string(strategy), check.name, run_check(check, device, strategy, Workload{}));
    }
  }
  for (const DriverCheck& check : all_driver_checks()) {
    if (arguments.wants("driver")) printer.check("driver", check.name, run_check(check, gpu));
  }
  if (arguments.wants("costs")) {
    measure(printer, "driver calls", [&] { printer.call_costs(measure_driver_calls(*device)); });
    measure(printer, "allocators", [&] { printer.allocator_costs(measure_allocators(device, arguments.strategies)); });
    measure(printer, "prices", [&] {
      measure_prices(gpu, arguments.thorough, [&](const MeasuredPrice& price) { printer.price(price); });
    });
  }
  printer.tally();
  if (printer.failed() > 0) return kFailed;
  const bool has_checks = arguments.wants("strategies") || arguments.wants("driver");
  return printer.passed() > 0 || !has_checks ? 0 : kCouldNotRun;
}

int parse_and_run(int count, char** words) {
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);  // So that a crash or a time limit loses no result.
  try {
    if (count > 1 && std::string_view(words[1]) == kChildFlag) return run_child({words + 2, words + count});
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
