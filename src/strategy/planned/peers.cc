#include "strategy/planned/peers.h"

#include <algorithm>

#include "strategy/planned/planned_arena.h"

namespace warmalloc::internal {
namespace {

// Whether a stream has most of the memory. What a resting one keeps, such as a model's weights, does not count.
bool has_leader(PlannedArena& taker, std::span<PlannedArena* const> donors) {
  std::size_t most = taker.large().held();
  std::size_t total = most;
  for (PlannedArena* donor : donors) {
    const std::size_t bytes = donor->is_resting() ? donor->idle_bytes() : donor->large().held();
    most = std::max(most, bytes);
    total += bytes;
  }
  return 2 * most > total;
}

}  // namespace

void look_for_peers(const Context& context, PlannedArena& taker, std::span<PlannedArena* const> donors,
                    std::size_t size, std::size_t missing) {
  if (!context.tuning.lend_to_peers || !context.options.page_moves) return;
  const auto live = static_cast<double>(std::max(context.allocated.high_water(), context.allocated.current() + size));
  if (static_cast<double>(context.memory.quota.held() + missing) <= context.tuning.peers_beyond * live) return;
  if (has_leader(taker, donors)) return;
  for (PlannedArena* donor : donors) {
    if (donor->large().held() == 0 || donor->track().planner().is_following()) continue;
    donor->large().log_frees();
    taker.large().log_frees();
  }
}

bool is_peer(PlannedArena& arena) { return arena.large().recent_frees() != nullptr; }

std::size_t spare_bytes(PlannedArena& arena, const Tuning& tuning) {
  if (!is_peer(arena) || arena.track().planner().is_following()) return 0;
  const std::size_t held = arena.large().held();
  const std::size_t spare = excess(held, arena.track().history().recent_peak(kLeastCoverage));
  return static_cast<double>(spare) >= tuning.least_spare * static_cast<double>(held) ? spare : 0;
}

}  // namespace warmalloc::internal
