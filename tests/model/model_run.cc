// Runs seeded programs against the model for as long as asked, or shows one of them call by call.
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "model/program.h"

namespace warmalloc::model {
namespace {

constexpr int kMostFailures = 20;

bool run_seed(std::uint64_t seed, Coverage& coverage, std::FILE* log) {
  Choices choices(seed);
  const Strategy strategy = choose_strategy(choices);
  const std::uint64_t before = coverage.operations;
  const std::string failure = run_program(strategy, choices, coverage, log);
  if (failure.empty()) return true;
  absl::PrintF("seed %d, %s, after %d operations: %s\n", seed, to_string(strategy), coverage.operations - before,
               failure);
  std::fflush(stdout);
  return false;
}

int run(const std::vector<absl::string_view>& arguments) {
  Coverage coverage;
  std::uint64_t seed = 0;
  if (arguments.size() == 2 && arguments[0] == "--show" && absl::SimpleAtoi(arguments[1], &seed)) {
    return run_seed(seed, coverage, stderr) ? 0 : 1;
  }
  std::uint64_t operations = 0;
  if (arguments.empty() || arguments.size() > 2 || !absl::SimpleAtoi(arguments[0], &operations) ||
      (arguments.size() == 2 && !absl::SimpleAtoi(arguments[1], &seed))) {
    absl::FPrintF(stderr, "usage: model_run OPERATIONS [FIRST_SEED]\n       model_run --show SEED\n");
    return 2;
  }
  int failures = 0;
  for (; coverage.operations < operations && failures < kMostFailures; ++seed) {
    if (!run_seed(seed, coverage, nullptr)) ++failures;
  }
  absl::PrintF("%s%d programs failed\n", to_string(coverage), failures);
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace warmalloc::model

int main(int argc, char** argv) { return warmalloc::model::run({argv + 1, argv + argc}); }
