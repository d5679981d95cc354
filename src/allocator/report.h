// What the arenas and the memory tell about themselves. None of it changes anything.
#pragma once

#include <vector>

#include "allocator/arenas.h"
#include "allocator/live_table.h"

namespace warmalloc::internal {

// Fills in all but what the caller counts itself.
Stats gather_stats(const Context& context, const Arenas& arenas);
// In no order.
std::vector<ChunkInfo> list_chunks(const Arenas& arenas);
void check_invariants(const Context& context, const Arenas& arenas, const LiveTable& live);

}  // namespace warmalloc::internal
