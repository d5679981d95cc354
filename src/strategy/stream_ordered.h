// The strategy `cuda_malloc_async`: the driver's own stream-ordered pool does the placing.
#pragma once

#include <memory>

#include "strategy/arena.h"

namespace warmalloc::internal {

std::unique_ptr<Policy> make_stream_ordered_policy(Context& context);

}  // namespace warmalloc::internal
