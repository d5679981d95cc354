// Which memory belongs to the tags that are to sleep or wake.
#pragma once

#include <string>
#include <vector>

#include "core/arenas.h"
#include "core/tags.h"
#include "features/sleep/work.h"
#include "warmalloc/sleep.h"

namespace warmalloc::internal {

// Adjacent extents of one tag and pool, within one reservation of addresses.
struct Run {
  Range range;
  Tag tag;
  PoolId pool = PoolId::none;
};

// The ranges of addresses in which the tags' blocks may lie, lowest first. They are valid while the lock is held.
std::vector<const AddressRange*> find_ranges(const Context& context, const Arenas& arenas, const TagNames& names);

// In ascending order, those of the tags' device extents that are in `state` and not held.
std::vector<Run> find_runs(const Context& context, const Arenas& arenas, const TagNames& names, ExtentState state);

// The parts of the runs whose contents have to outlast a sleep.
RangesByTag contents_of(const std::vector<Run>& runs, const Context& context, const Arenas& arenas,
                        const TagNames& names);

// The chunks less what sleeps. A block that sleeps in part is cut short.
std::vector<ChunkInfo> awake_parts(const std::vector<ChunkInfo>& chunks, const PageTable& pages);

// Tells the observers how much of each of the tags' blocks sleeps now.
void announce_sleeping_blocks(const Context& context, const Arenas& arenas, const TagNames& names);

// What the tags still hold on the device. `failure` is why the driver has not taken all that it was offered.
std::vector<Unreleased> find_unreleased(const Context& context, const Arenas& arenas, const TagNames& names,
                                        const std::string& failure);

}  // namespace warmalloc::internal
