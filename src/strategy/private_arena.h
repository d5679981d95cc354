// The memory of a private pool.
#pragma once

#include <memory>

#include "strategy/arena.h"

namespace warmalloc::internal {

// Graphs and other libraries hold on to these addresses, so whatever the strategy and its options, each miss takes a
// plain chunk of just its size, and nothing moves.
std::unique_ptr<Arena> make_private_arena(Context& context, std::shared_ptr<StreamClock> clock);

}  // namespace warmalloc::internal
