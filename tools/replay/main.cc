// warmalloc-replay. Like every front end, it uses the public interface alone.
#include <algorithm>
#include <exception>
#include <iostream>
#include <stdexcept>

#include "arguments.h"
#include "min_capacity.h"
#include "outcome.h"
#include "progress.h"
#include "warmalloc/device.h"
#include "warmalloc/errors.h"

namespace warmalloc::program {
namespace {

constexpr const char* kCapacityFlag = "FLAGS_warmalloc_simulated_memory";
constexpr int kNoneCompleted = 3;

struct BadUsage : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// An argument is spelt as the flag with the same meaning is.
Options parse_as_flag(const std::string& argument, const std::string& flag, const std::string& value) {
  try {
    return parse_options({{flag, value}});
  } catch (const Error& error) {
    std::string message = error.what();
    if (const std::size_t at = message.find(flag); at != std::string::npos) message.replace(at, flag.size(), argument);
    throw BadUsage(message);
  }
}

std::vector<Strategy> chosen_strategies(const Arguments& arguments) {
  if (arguments.strategies.empty()) {
    return {Strategy::planned, Strategy::auto_growth, Strategy::auto_growth_v2, Strategy::cuda_malloc_async};
  }
  std::vector<Strategy> strategies;
  strategies.reserve(arguments.strategies.size());
  for (const std::string& name : arguments.strategies) {
    strategies.push_back(parse_as_flag("--strategy", "FLAGS_warmalloc_strategy", name).strategy);
  }
  return strategies;
}

ReplaySettings chosen_settings(const Arguments& arguments, const Options& options) {
  ReplaySettings settings;
  settings.gpu = arguments.gpu;
  settings.lag = arguments.lag ? ReplaySettings::kUntilWaitedFor : arguments.lag_events;
  settings.timeline_points = arguments.timeline_points;
  // A fraction of the card means nothing on a boundless one.
  if (environment_flags().contains(kCapacityFlag) || options.initial_reserve_fraction > 0) {
    settings.capacity = options.simulated_memory;
  }
  if (!arguments.capacity.empty()) {
    settings.capacity = parse_as_flag("--capacity", kCapacityFlag, arguments.capacity).simulated_memory;
  }
  return settings;
}

Trace load(const Arguments& arguments, Progress& progress) {
  const ReadSettings settings{
      .max_events = arguments.max_events, .warmup_steps = arguments.warmup_steps, .progress = progress.task("reading")};
  return arguments.trace == "-" ? read_trace(std::cin, settings) : read_trace(arguments.trace, settings);
}

Outcome measure(const Trace& trace, const Options& options, ReplaySettings settings, bool with_min_capacity,
                Progress& progress) {
  const std::string name = to_string(options.strategy);
  Outcome outcome;
  outcome.strategy = options.strategy;
  try {
    settings.progress = progress.task("replaying " + name);
    outcome.result = replay(trace, options, settings);
    settings.progress = progress.task("sizing the device for " + name);
    settings.capacity = std::max(settings.capacity, ReplaySettings().capacity);
    if (with_min_capacity) outcome.min_capacity = find_min_capacity(trace, options, settings);
  } catch (const Error& error) {
    throw Error(error.code(), name + ": " + error.what());
  }
  return outcome;
}

int run(const Arguments& arguments) {
  const Options options = options_from_environment(arguments.gpu.value_or(0));
  const std::vector<Strategy> strategies = chosen_strategies(arguments);
  const ReplaySettings settings = chosen_settings(arguments, options);
  Report report;
  report.device = arguments.gpu ? open_cuda_device(*arguments.gpu)->info().name : "simulated";
  report.with_min_capacity = arguments.min_capacity;
  report.with_timeline = arguments.timeline_points != 0;

  Progress progress(!arguments.quiet);
  const Trace trace = load(arguments, progress);
  progress.erase();
  for (const std::string& warning : trace.warnings) std::cerr << "warmalloc-replay: warning: " << warning << ".\n";
  report.warnings = trace.warnings;
  report.steps_estimated = trace.steps_estimated;
  for (const Strategy strategy : strategies) {
    Options own = options;
    own.strategy = strategy;
    if (strategy != Strategy::planned) own.memory_scaling = 1;  // The others cannot overflow to the host.
    report.outcomes.push_back(measure(trace, own, settings, arguments.min_capacity, progress));
  }
  progress.erase();

  if (arguments.json) {
    print_json(report);
  } else {
    std::cout << arguments.trace << ": " << trace.events.size() << " events, on "
              << (arguments.gpu ? report.device : "a simulated device (no GPU is used)") << "\n\n";
    print_table(report);
    if (arguments.steps) print_steps(report);
  }
  if (!std::cout.flush()) throw std::runtime_error("cannot write to standard output");
  const auto completed = [](const Outcome& outcome) { return outcome.result.completed; };
  return std::ranges::any_of(report.outcomes, completed) ? 0 : kNoneCompleted;
}

}  // namespace
}  // namespace warmalloc::program

int main(int argc, char** argv) {
  try {
    const auto parsed = warmalloc::program::parse_arguments(argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    return warmalloc::program::run(std::get<warmalloc::program::Arguments>(parsed));
  } catch (const std::exception& error) {
    std::cerr << "warmalloc-replay: " << error.what() << '\n';
    return dynamic_cast<const warmalloc::program::BadUsage*>(&error) != nullptr ? 2 : 1;
  }
}
