// Finds the memory for a request that its own heap cannot serve: another stream's, idle extents, or new ones.
#pragma once

#include <cstddef>
#include <optional>

#include "strategy/mapped/remap.h"
#include "strategy/planned/shared.h"

namespace warmalloc::internal {

struct Need {
  PlannedArena& arena;
  Heap& heap;
  std::size_t size = 0;
  Leeway leeway;
  Remap::Deliver deliver;       // Gets the block, now or when the work is settled.
  std::optional<Range> slot{};  // These addresses, or none.
  RangeSet avoid{};
  bool may_borrow = false;  // It may have extents that its own plan will have to fetch back.
};

// Gives nothing if the slot cannot be had.
std::optional<Answer> supply(Shared& shared, const Need& need);

}  // namespace warmalloc::internal
