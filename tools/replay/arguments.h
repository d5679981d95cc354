// The command line of warmalloc-replay.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace warmalloc::program {

struct Arguments {
  std::string trace;
  std::vector<std::string> strategies;
  std::string capacity;
  std::optional<int> gpu;
  bool lag = false;
  std::size_t lag_events = 0;
  std::size_t max_events = 0;
  std::optional<std::size_t> warmup_steps;
  bool min_capacity = false;
  bool json = false;
  bool steps = false;
  std::size_t timeline_points = 0;
  bool quiet = false;
};

// Gives the exit status instead, once it has printed help or an error.
std::variant<Arguments, int> parse_arguments(int count, char** words);

}  // namespace warmalloc::program
