// The strategy `planned`: learn the step, pack it, and serve from the packing. See docs/design.md.
#pragma once

#include <memory>

#include "strategy/arena.h"

namespace warmalloc::internal {

// The device must have virtual memory.
std::unique_ptr<Policy> make_planned_policy(Context& context);

}  // namespace warmalloc::internal
