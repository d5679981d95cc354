// The work of looking for a step and making a plan of it.
#pragma once

#include <memory>

#include "strategy/planned/shared.h"

namespace warmalloc::internal {

// The track's planner has begun a draft with this brief. Under the lock, the work only copies, a slice at a time.
std::unique_ptr<Work> draft_plan(Shared& shared, Track& track, const Brief& brief);

}  // namespace warmalloc::internal
