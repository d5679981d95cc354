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

Peers::~Peers() {
  for (const Lender& lender : lenders_) lender.arena->large().rejoin();
}

// A stream stays a peer, since any of them has most of the memory now and then.
void Peers::open(PlannedArena& taker, std::span<PlannedArena* const> donors) {
  const bool are_peers = !has_leader(taker, donors);
  for (PlannedArena* donor : donors.first(std::min(donors.size(), kMostDonors))) {
    Heap& heap = donor->large();
    if (heap.held() == 0 || donor->track().planner().is_following()) continue;
    if (are_peers) {
      taker.large().log_frees();
      heap.log_frees();
    }
    if (!heap.can_part()) continue;
    Lender& lender = lenders_.emplace_back(Lender{.arena = donor});
    lender.finished_bytes = heap.part_finished();
  }
}

std::optional<std::size_t> Peers::finished_bytes(const PlannedArena& arena) const {
  const auto lender = std::ranges::find(lenders_, &arena, &Lender::arena);
  return lender != lenders_.end() ? std::optional(lender->finished_bytes) : std::nullopt;
}

}  // namespace warmalloc::internal
