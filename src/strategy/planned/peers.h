// Streams that each have work of their own, as the threads of a server do.
//
// Peers peak at different times, and so lend each other the extents that they have finished with. Where one stream
// leads, as in training, the others follow its step, and whatever one lent it would soon want back.
#pragma once

#include <cstddef>
#include <span>

namespace warmalloc::internal {

class PlannedArena;
struct Context;
struct Tuning;

// For a request of `size` that would make `taker` grow by `missing`. The streams become peers if none of them leads,
// and they would reserve far more than has ever been live.
void look_for_peers(const Context& context, PlannedArena& taker, std::span<PlannedArena* const> donors,
                    std::size_t size, std::size_t missing);

// A stream stays one, since any peer has most of the memory now and then.
bool is_peer(PlannedArena& arena);

// What a peer holds and has not needed lately. Nothing for any other stream.
std::size_t spare_bytes(PlannedArena& arena, const Tuning& tuning);

}  // namespace warmalloc::internal
