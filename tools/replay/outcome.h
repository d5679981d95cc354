// What warmalloc-replay finds out about one strategy, and how it prints that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "warmalloc/replay.h"

namespace warmalloc::program {

struct Outcome {
  Strategy strategy = Strategy::planned;
  ReplayResult result;
  std::optional<std::size_t> min_capacity;
};

struct Report {
  std::string device;  // "simulated", or the GPU's name.
  bool steps_estimated = false;
  bool with_min_capacity = false;
  bool with_timeline = false;
  std::vector<std::string> warnings;
  std::vector<Outcome> outcomes;
};

// The mean over the steps that are not warming, if there are any.
std::optional<double> per_step(const ReplayResult& result, std::uint64_t ReplayStep::*counter);

void print_table(const Report& report);
void print_steps(const Report& report);
void print_json(const Report& report);

}  // namespace warmalloc::program
