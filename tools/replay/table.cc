#include <algorithm>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "outcome.h"

namespace warmalloc::program {
namespace {

using Row = std::vector<std::string>;

constexpr const char* kUnknown = "-";

std::string decimal(double value, int places) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(places) << value;
  return text.str();
}

std::string size(std::size_t bytes) {
  constexpr std::size_t kMiB = std::size_t{1} << 20U;
  constexpr std::size_t kGiB = std::size_t{1} << 30U;
  if (bytes < kMiB) return std::to_string(bytes) + " B";
  const auto value = static_cast<double>(bytes);
  return bytes < kGiB ? decimal(value / kMiB, 2) + " MiB" : decimal(value / kGiB, 2) + " GiB";
}

// The first column is aligned left and the others right.
void print(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  for (const Row& row : rows) {
    std::cout << std::left << std::setw(static_cast<int>(widths[0])) << row[0] << std::right;
    for (std::size_t column = 1; column < row.size(); ++column) {
      std::cout << "  " << std::setw(static_cast<int>(widths[column])) << row[column];
    }
    std::cout << '\n';
  }
}

Row summary(const Outcome& outcome) {
  const ReplayResult& result = outcome.result;
  const Stats& stats = result.stats;
  const std::optional<double> calls = per_step(result, &ReplayStep::driver_calls);
  return {
      std::string(to_string(outcome.strategy)) + (result.completed ? "" : " (failed)"),
      size(stats.max_allocated),
      size(stats.max_reserved),
      stats.max_allocated == 0
          ? kUnknown
          : decimal(static_cast<double>(stats.max_reserved) / static_cast<double>(stats.max_allocated), 3),
      size(stats.max_reserved_in_warmup),
      result.warmup_end ? size(stats.max_reserved_after_warmup) : kUnknown,
      std::to_string(stats.driver_calls),
      calls ? decimal(*calls, 1) : kUnknown,
      std::to_string(stats.waits),
      result.settled_steps == 0 ? kUnknown
                                : std::to_string(result.busy_steps) + "/" + std::to_string(result.settled_steps),
  };
}

void print_remarks(const Outcome& outcome) {
  const Stats& stats = outcome.result.stats;
  const char* name = to_string(outcome.strategy);
  if (!outcome.result.completed) {
    std::cout << name << " stopped at event " << outcome.result.events + 1 << ": " << outcome.result.out_of_memory
              << '\n';
  } else if (stats.strategy != outcome.strategy) {
    std::cout << name << " fell back to " << to_string(stats.strategy) << ".\n";
  } else if (outcome.strategy == Strategy::planned) {
    std::cout << name << ": plans made " << stats.plans_made << ", pages moved " << stats.pages_moved << ", "
              << (stats.no_plan_reason.empty() ? decimal(100 * stats.plan_share, 1) + "% of large requests on the plan"
                                               : "no plan: " + stats.no_plan_reason)
              << '\n';
  }
}

}  // namespace

std::optional<double> per_step(const ReplayResult& result, std::uint64_t ReplayStep::*counter) {
  double steps = 0;
  double total = 0;
  for (const ReplayStep& step : result.steps) {
    if (step.warming) continue;
    steps += 1;
    total += static_cast<double>(step.*counter);
  }
  return steps > 0 ? std::optional(total / steps) : std::nullopt;
}

void print_table(const Report& report) {
  std::vector<Row> rows = {
      {"", "peak", "peak", "reserved /", "reserved", "after", "driver", "calls", "", "busy"},
      {"strategy", "allocated", "reserved", "allocated", "in warmup", "warmup", "calls", "per step", "waits", "steps"}};
  if (report.with_min_capacity) {
    rows[0].emplace_back("smallest");
    rows[1].emplace_back("device");
  }
  for (const Outcome& outcome : report.outcomes) {
    Row& row = rows.emplace_back(summary(outcome));
    if (report.with_min_capacity) row.push_back(outcome.min_capacity ? size(*outcome.min_capacity) : kUnknown);
  }
  print(rows);
  std::cout << '\n';
  for (const Outcome& outcome : report.outcomes) print_remarks(outcome);
  if (report.steps_estimated) std::cout << "The trace marks no steps; they are estimated from its repeating sizes.\n";
  std::cout << "Calls per step leave out warmup and the next whole step. A busy step calls the driver or waits,\n"
               "although the live peak has settled.\n";
}

void print_steps(const Report& report) {
  for (const Outcome& outcome : report.outcomes) {
    std::cout << '\n' << to_string(outcome.strategy) << '\n';
    std::vector<Row> rows = {{"step", "peak requested", "reserved", "driver calls", "waits", "pages moved", "state"}};
    for (const ReplayStep& step : outcome.result.steps) {
      const char* unsettled = step.warming ? "warming" : "growing";
      const char* settled = step.busy() ? "busy" : "quiet";
      rows.push_back({std::to_string(rows.size()), size(step.max_requested), size(step.reserved),
                      std::to_string(step.driver_calls), std::to_string(step.waits), std::to_string(step.pages_moved),
                      step.settled ? settled : unsettled});
    }
    print(rows);
  }
}

}  // namespace warmalloc::program
