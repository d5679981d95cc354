// Paddle's two strategies.
#pragma once

#include <memory>

#include "strategy/arena.h"

namespace warmalloc::internal {

// Best fit from the first request.
std::unique_ptr<Policy> make_best_fit_policy(Context& context);

// In warmup each size gets chunks of its own, so that the blocks which outlive it pin no more than themselves. The
// other chunks are released when warmup ends, and best fit takes over.
std::unique_ptr<Policy> make_exact_warmup_policy(Context& context);

}  // namespace warmalloc::internal
