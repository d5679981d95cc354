// Runs seeded programs against the model for as long as asked, or shows one of them call by call.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "model/program.h"

namespace warmalloc::model {
namespace {

constexpr int kShownOfAKind = 3;

// How many programs broke each promise.
using Failures = std::map<std::string, int>;

// Without its numbers, and without the message that it quotes.
std::string kind_of(const std::string& failure) {
  std::vector<std::string> words = absl::StrSplit(failure.substr(0, failure.find(';')), ' ');
  std::ranges::replace_if(
      words, [](const std::string& word) { return std::ranges::any_of(word, absl::ascii_isdigit); },
      std::string(1, 'N'));
  return absl::StrJoin(words, " ");
}

// A program takes a few seconds at most, unless the allocator hangs.
void watch(std::uint64_t seed) {
  constexpr unsigned kSeconds = 120;
  static std::string message;
  message = absl::StrFormat("seed %d does not end\n", seed);
  std::signal(SIGALRM, [](int) { _exit(write(STDOUT_FILENO, message.data(), message.size()) < 0 ? 2 : 1); });
  alarm(kSeconds);
}

void run_seed(std::uint64_t seed, Coverage& coverage, Failures& failures, std::FILE* log) {
  if (log == nullptr) watch(seed);
  Choices choices(seed);
  const Strategy strategy = choose_strategy(choices);
  const std::uint64_t before = coverage.operations;
  const std::string failure = run_program(strategy, choices, coverage, log);
  if (failure.empty() || ++failures[kind_of(failure)] > kShownOfAKind) return;
  absl::PrintF("seed %d, %s, after %d operations: %s\n", seed, to_string(strategy), coverage.operations - before,
               failure);
  std::fflush(stdout);
}

int run(const std::vector<absl::string_view>& arguments) {
  Coverage coverage;
  Failures failures;
  std::uint64_t seed = 0;
  if (arguments.size() == 2 && arguments[0] == "--show" && absl::SimpleAtoi(arguments[1], &seed)) {
    run_seed(seed, coverage, failures, stderr);
    return failures.empty() ? 0 : 1;
  }
  std::uint64_t operations = 0;
  if (arguments.empty() || arguments.size() > 2 || !absl::SimpleAtoi(arguments[0], &operations) ||
      (arguments.size() == 2 && !absl::SimpleAtoi(arguments[1], &seed))) {
    absl::FPrintF(stderr, "usage: model_run OPERATIONS [FIRST_SEED]\n       model_run --show SEED\n");
    return 2;
  }
  while (coverage.operations < operations) run_seed(seed++, coverage, failures, nullptr);
  absl::PrintF("%s%d kinds of failure\n", to_string(coverage), failures.size());
  for (const auto& [kind, programs] : failures) absl::PrintF("%6d  %s\n", programs, kind);
  return failures.empty() ? 0 : 1;
}

}  // namespace
}  // namespace warmalloc::model

int main(int argc, char** argv) { return warmalloc::model::run({argv + 1, argv + argc}); }
