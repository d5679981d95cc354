#include <iostream>
#include <nlohmann/json.hpp>

#include "outcome.h"

namespace warmalloc::program {
namespace {

using Json = nlohmann::ordered_json;

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json describe(const std::vector<ReplayStep>& steps) {
  Json list = Json::array();
  for (const ReplayStep& step : steps) {
    list.push_back({{"max_requested", step.max_requested},
                    {"reserved", step.reserved},
                    {"driver_calls", step.driver_calls},
                    {"waits", step.waits},
                    {"pages_moved", step.pages_moved},
                    {"warming", step.warming},
                    {"settled", step.settled},
                    {"busy", step.busy()}});
  }
  return list;
}

Json describe(const std::vector<TimelinePoint>& timeline) {
  Json list = Json::array();
  for (const TimelinePoint& point : timeline) list.push_back({point.event, point.requested, point.reserved});
  return list;
}

Json describe(const std::vector<PlanInfo>& plans) {
  Json list = Json::array();
  for (const PlanInfo& plan : plans) {
    Json slots = Json::array();
    for (const PlanSlot& slot : plan.slots) slots.push_back({slot.offset, slot.size, slot.birth, slot.lifetime});
    list.push_back({{"size", plan.size}, {"requests", plan.requests}, {"slots", std::move(slots)}});
  }
  return list;
}

Json describe(const Outcome& outcome, const Report& report) {
  const ReplayResult& result = outcome.result;
  const Stats& stats = result.stats;
  const auto after_warmup = [&](std::uint64_t Stats::*counter) {
    return result.warmup_end ? Json(stats.*counter - result.stats_at_warmup_end.*counter) : Json();
  };
  Json json;
  json["strategy"] = to_string(outcome.strategy);
  json["strategy_used"] = to_string(stats.strategy);
  json["device"] = report.device;
  json["completed"] = result.completed;
  json["out_of_memory"] = result.completed ? Json() : Json(result.out_of_memory);
  json["events"] = result.events;
  json["warmup_end"] = or_null(result.warmup_end);
  json["max_requested"] = stats.max_requested;
  json["max_allocated"] = stats.max_allocated;
  json["max_reserved"] = stats.max_reserved;
  json["max_allocated_in_warmup"] = stats.max_allocated_in_warmup;
  json["max_allocated_after_warmup"] = stats.max_allocated_after_warmup;
  json["max_reserved_in_warmup"] = stats.max_reserved_in_warmup;
  json["max_reserved_after_warmup"] = stats.max_reserved_after_warmup;
  json["max_on_host"] = stats.max_on_host;
  json["allocations"] = stats.allocations;
  json["frees"] = stats.frees;
  json["driver_calls"] = stats.driver_calls;
  json["driver_calls_after_warmup"] = after_warmup(&Stats::driver_calls);
  json["driver_calls_per_step"] = or_null(per_step(result, &ReplayStep::driver_calls));
  json["waits"] = stats.waits;
  json["waits_after_warmup"] = after_warmup(&Stats::waits);
  json["waits_per_step"] = or_null(per_step(result, &ReplayStep::waits));
  json["settled_steps"] = result.settled_steps;
  json["busy_steps"] = result.busy_steps;
  json["pages_moved"] = stats.pages_moved;
  json["plans_made"] = stats.plans_made;
  json["plan_share"] = stats.plan_share;
  json["no_plan_reason"] = stats.no_plan_reason;
  if (report.with_min_capacity) json["min_capacity"] = or_null(outcome.min_capacity);
  json["warnings"] = report.warnings;
  json["steps_estimated"] = report.steps_estimated;
  json["steps"] = describe(result.steps);
  if (report.with_timeline) {
    json["timeline"] = describe(result.timeline);
    json["plans"] = describe(result.plans);
  }
  return json;
}

}  // namespace

// One strategy a line.
void print_json(const Report& report) {
  const char* separator = "[\n";
  for (const Outcome& outcome : report.outcomes) {
    std::cout << std::exchange(separator, ",\n") << describe(outcome, report);
  }
  std::cout << "\n]\n";
}

}  // namespace warmalloc::program
