// The strategy `cuda_malloc_async`: the driver's own stream-ordered pool does the placing.
#pragma once

#include <memory>

#include "strategy/arena.h"

namespace warmalloc::internal {

// The default stream's arena must be opened first and outlive the others.
std::unique_ptr<Policy> make_stream_ordered_policy(Context& context);

}  // namespace warmalloc::internal
