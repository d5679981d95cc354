#include "arguments.h"

#include <CLI/CLI.hpp>
#include <limits>

namespace warmalloc::program {

std::variant<Arguments, int> parse_arguments(int count, char** words) {
  Arguments arguments;
  CLI::App app("Replays an allocation trace under each strategy, on a simulated device unless told otherwise.",
               "warmalloc-replay");
  app.footer("FLAGS_ variables apply as they would to the job. The exit status is 3 if no strategy completes.");
  const auto positive = CLI::Range(1L, std::numeric_limits<long>::max()).description("");

  app.add_option("trace", arguments.trace, "A warmalloc trace or an RMM log, gzipped or not; - for standard input")
      ->required();
  app.add_option("-s,--strategy", arguments.strategies,
                 "planned, auto_growth, auto_growth_v2 or cuda_malloc_async; may be repeated (default: all)")
      ->allow_extra_args(false)
      ->delimiter(',');
  auto* json = app.add_flag("--json", arguments.json, "Print an array with one object per strategy");
  app.add_flag("--steps", arguments.steps, "Also print a table of each strategy's steps");
  app.add_option("--timeline", arguments.timeline_points, "Add this many points of memory over time, and the plans")
      ->check(positive)
      ->needs(json);
  auto* gpu = app.add_option("--gpu", arguments.gpu, "Replay on the GPU with this ordinal");
  app.add_option("--capacity", arguments.capacity, "The simulated device's memory, such as 80GiB (default: 1TiB)")
      ->excludes(gpu);
  app.add_flag("--min-capacity", arguments.min_capacity, "Find the smallest device on which each strategy completes")
      ->excludes(gpu);
  auto* lag = app.add_flag("--lag", arguments.lag, "Streams finish only when waited for; unsafe reuse is an error")
                  ->excludes(gpu);
  app.add_option("--lag-events", arguments.lag_events, "As --lag, but streams finish this many events behind the host")
      ->check(positive)
      ->excludes(gpu, lag);
  app.add_option("--warmup-steps", arguments.warmup_steps, "End warmup after this step, whatever the trace says")
      ->check(CLI::Range(0L, std::numeric_limits<long>::max()).description(""));
  app.add_option("--max-events", arguments.max_events, "Read only this many events")->check(positive);
  app.add_flag("-q,--quiet", arguments.quiet, "Show no progress");

  try {
    app.parse(count, words);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return arguments;
}

}  // namespace warmalloc::program
