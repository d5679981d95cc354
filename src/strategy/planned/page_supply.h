// Decides where the pages for a window come from: the driver, or some heap's idle memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "strategy/planned/budget.h"
#include "strategy/planned/paged_heap.h"

namespace warmalloc::internal {

// How badly idle pages are wanted.
enum class Urge {
  surplus,    // Only those that nobody expects to need again.
  borrow,     // A plan's too, though it will have to fetch them back.
  desperate,  // All: the driver has no more.
};

// A heap that may give up its idle pages, but for those at the addresses `keep`.
struct Source {
  PagedHeap* heap = nullptr;
  RangeSet keep;
  bool* taken = nullptr;  // Set if it gives any up.
};

// Whoever holds pages.
class PageHolder {
 public:
  virtual void offer(Urge urge, const PagedHeap& taker, std::vector<Source>& sources) = 0;

 protected:
  ~PageHolder() = default;
};

class PageSupply {
 public:
  explicit PageSupply(Context& context) : context_(context) {}

  void enrol(PageHolder& holder) { holders_.push_back(&holder); }
  void dismiss(PageHolder& holder) { std::erase(holders_, &holder); }

  // Returns nothing once the ledger has the pages spare, and otherwise what has to happen first. Beyond the budget,
  // pages are moved as far as `urge` allows, and then created.
  std::optional<Growth> provide(const PagedHeap& heap, const Window& window, Urge urge, Leeway leeway, Chores& chores);

  Budget& budget() { return budget_; }
  std::uint64_t pages_moved() const { return pages_moved_; }

 private:
  bool evict(const std::vector<Source>& sources, std::size_t count, Pages which, Chores& chores);
  std::optional<Growth> move(std::size_t count, Urge urge, const PagedHeap& heap, const Window& window, Leeway leeway,
                             Chores& chores);

  Context& context_;
  Budget budget_;
  std::vector<PageHolder*> holders_;
  std::uint64_t pages_moved_ = 0;
};

}  // namespace warmalloc::internal
