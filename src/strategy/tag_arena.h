// The memory of a tag, outside private pools.
#pragma once

#include <memory>

#include "strategy/arena.h"

namespace warmalloc::internal {

// It is mapped memory whatever the strategy, since only that can sleep, unless the device has none.
std::unique_ptr<Arena> make_tag_arena(Context& context, std::shared_ptr<Timeline> timeline);

}  // namespace warmalloc::internal
