#include "strategy/planned/page_supply.h"

#include <algorithm>

namespace warmalloc::internal {

std::optional<Growth> PageSupply::provide(const PagedHeap& heap, const Window& window, Urge urge, Leeway leeway,
                                          Chores& chores) {
  Ledger& ledger = context_.ledger;
  const std::size_t lacking = excess(window.missing, ledger.spare_pages());
  if (lacking > 0 && leeway.may_release && context_.options.page_moves) {
    const Meter& live = context_.allocated;
    const std::size_t budget = budget_.bytes(std::max(live.high_water(), live.current() + window.range.size()));
    // Slack is for speed, so a job that fits the device must not overflow for its sake.
    const std::size_t creatable = ledger.creatable_pages(lacking, ledger.on_host().current() > 0);
    const std::size_t affordable = std::min(creatable, excess(budget, ledger.held()) / ledger.info().page_size);
    for (const Urge level : {Urge::surplus, Urge::borrow, Urge::desperate}) {
      const std::size_t count = lacking - (level <= urge ? affordable : creatable);
      if (count == 0) break;
      if (auto growth = move(count, level, heap, window, leeway, chores)) return growth;
    }
  }
  if (const Refusal refusal = ledger.stock_pages(window.missing)) return Growth{.refusal = refusal};
  return std::nullopt;
}

// Returns nothing if there are no such pages, or none that can be had without a wait that is not allowed.
std::optional<Growth> PageSupply::move(std::size_t count, Urge urge, const PagedHeap& heap, const Window& window,
                                       Leeway leeway, Chores& chores) {
  std::vector<Source> sources;
  for (PageHolder* holder : holders_) holder->offer(urge, heap, sources);

  std::size_t evicted = 0;
  Ticket ticket;
  for (Source& source : sources) {
    if (source.heap == &heap) source.keep.add(window.range);
    const std::size_t taken = evicted < count ? source.heap->evict(count - evicted, source.keep, chores) : 0;
    if (taken > 0 && source.taken != nullptr) *source.taken = true;
    evicted += taken;
    // The requesting stream is waited for last: it has the most work queued, and others may have finished already.
    if (evicted > 0 || (ticket.outstanding() && ticket.clock != heap.clock())) continue;
    if (const Ticket next{source.heap->clock(), source.heap->idle_until(source.keep)}; next.outstanding())
      ticket = next;
  }
  pages_moved_ += evicted;
  if (evicted > 0) return Growth{};
  if (leeway.may_wait && ticket.outstanding()) return Growth{.wait = ticket};
  return std::nullopt;
}

}  // namespace warmalloc::internal
