// Turns a step that has been found into the entries of a plan.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "placement/history.h"
#include "placement/step_finder.h"
#include "strategy/planned/plan.h"

namespace warmalloc::internal {

// Both kinds of draft have been through the plan checker.
struct Draft {
  std::vector<Plan::Entry> entries;
  std::size_t next = 0;  // The entry that the next request should be.
};

// Keeps the addresses that the step has just had, if they can be used round after round. No page then has to move.
std::optional<Draft> draft_as_seen(const History& history, const Step& step, std::size_t alignment);

// Packs the step, at the addresses that `place` finds for that many bytes.
std::optional<Draft> draft_packed(const History& history, const Step& step, std::size_t alignment,
                                  absl::FunctionRef<std::optional<Address>(std::size_t)> place);

}  // namespace warmalloc::internal
