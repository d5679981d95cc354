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
    // Slack is for speed, so it is never spent on the host, and a job that fits the device does not overflow at all.
    const Ledger::Creatable room = ledger.creatable_pages(lacking);
    const std::size_t creatable = ledger.on_host().current() > 0 ? room.in_all : room.on_device;
    const std::size_t affordable = std::min(room.on_device, excess(budget, ledger.held()) / ledger.info().page_size);
    for (const Urge level : {Urge::surplus, Urge::borrow, Urge::desperate}) {
      const std::size_t count = lacking - (level <= urge ? affordable : creatable);
      if (count == 0) break;
      if (auto growth = move(count, level, heap, window, leeway, chores)) return growth;
    }
  }
  if (const Refusal refusal = ledger.stock_pages(window.missing)) return Growth{.refusal = refusal};
  return std::nullopt;
}

bool PageSupply::evict(const std::vector<Source>& sources, std::size_t count, Pages which, Chores& chores) {
  std::size_t evicted = 0;
  for (const Source& source : sources) {
    const std::size_t taken = source.heap->evict(count - evicted, source.keep, which, chores);
    if (taken > 0 && source.taken != nullptr) *source.taken = true;
    evicted += taken;
  }
  pages_moved_ += evicted;
  return evicted > 0;
}

// Returns nothing if there are no such pages, or none that can be had without a wait that is not allowed.
std::optional<Growth> PageSupply::move(std::size_t count, Urge urge, const PagedHeap& heap, const Window& window,
                                       Leeway leeway, Chores& chores) {
  std::vector<Source> sources;
  for (PageHolder* holder : holders_) holder->offer(urge, heap, sources);

  for (Source& source : sources) {
    if (source.heap == &heap) source.keep.add(window.range);
  }
  // A page on the host is moved only when the device has none to spare.
  const bool has_host_pages = context_.ledger.on_host().current() > 0;
  if ((has_host_pages && evict(sources, count, Pages::on_device, chores)) || evict(sources, count, Pages::any, chores))
    return Growth{};

  Ticket ticket;
  for (const Source& source : sources) {
    // The requesting stream is waited for last: it has the most work queued, and others may have finished already.
    if (ticket.outstanding() && ticket.clock != heap.clock()) break;
    const Ticket next{source.heap->clock(), source.heap->idle_until(source.keep)};
    if (next.outstanding()) ticket = next;
  }
  if (leeway.may_wait && ticket.outstanding()) return Growth{.wait = ticket};
  return std::nullopt;
}

}  // namespace warmalloc::internal
