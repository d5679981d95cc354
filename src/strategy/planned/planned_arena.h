// One stream's memory under the strategy `planned`.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "placement/history.h"
#include "placement/lasting_sizes.h"
#include "strategy/arena.h"
#include "strategy/planned/page_supply.h"
#include "strategy/planned/planner.h"
#include "strategy/planned/small_heap.h"

namespace warmalloc::internal {

class PlannedArena;

// What the arenas of one allocator share.
struct PlannedShared {
  explicit PlannedShared(Context& context) : supply(context) {}

  PageSupply supply;
  std::vector<PlannedArena*> arenas;
  bool held_in_warmup = false;  // By set_warmup(true).
  bool frozen_by_user = false;
  std::uint64_t plans_made = 0;
  // Those of arenas that have been closed.
  std::uint64_t past_large_requests = 0;
  std::uint64_t past_planned_requests = 0;
};

class PlannedArena final : public Arena, private PageHolder {
 public:
  PlannedArena(Context& context, std::shared_ptr<StreamClock> clock, PlannedShared& shared);
  ~PlannedArena() override;

  Block* take(std::size_t size) override {
    if (size < kSmallestLarge) {
      Block* block = small_.take_cached(size);
      return block != nullptr ? block : take_small(size);
    }
    Block* block = planner_.plan() != nullptr ? planner_.plan()->take_next(size) : nullptr;
    if (block == nullptr) return take_large(size);
    block->serial = history_.note_request(size, block->address);
    return block;
  }

  void put(Block* block) noexcept override {
    if (block->size < kSmallestLarge) return small_.put(block);
    history_.note_free(block->serial, block->size);
    if (block->slot != Block::kNoSlot) return planner_.plan()->put(block);
    large_.put(block);
  }

  Growth grow(std::size_t size, Leeway leeway, Chores& chores) override;
  std::size_t release_idle(std::size_t wanted, Occasion occasion, Chores& chores) override;
  Tick idle_until(Occasion occasion) override;

  void regrant() override;
  bool holds_memory() const override { return large_.mapped_bytes() + small_.heap().mapped_bytes() > 0; }
  std::size_t largest_free() override;
  void list(std::vector<ChunkInfo>& chunks) override;

  void freeze() { react(planner_.freeze()); }
  void drop_plan() { planner_.drop_plans(); }
  const Planner& planner() const { return planner_; }
  std::size_t address_space() const { return large_.address_space() + small_.heap().address_space(); }

  struct Counts {
    std::uint64_t large = 0;
    std::uint64_t planned = 0;
  };
  Counts counts() const { return {history_.end(), history_.end() - unplanned_requests_}; }
  Counts counts_when_planned() const { return counts_when_planned_; }

 private:
  Block* take_small(std::size_t size);
  Block* take_large(std::size_t size);
  Block* take_unplanned(std::size_t size);
  Block* book(Block* block, std::optional<std::uint32_t> index);
  void review();
  void react(Planner::Outcome outcome);

  Growth grow_large(std::size_t size, std::optional<std::uint32_t> index, Leeway leeway, Chores& chores);
  std::optional<Window> find_window(PagedHeap& heap, std::size_t size, const RangeSet& avoid);
  Growth fill(PagedHeap& heap, const std::optional<Window>& window, Urge urge, Leeway leeway, Chores& chores);
  void note_pages_fetched();
  std::size_t small_allowance() const;
  // Brings the heaps' own records up to date, for whoever needs to see all idle memory.
  void expose_idle_memory();
  void offer(Urge urge, const PagedHeap& taker, std::vector<Source>& sources) override;

  History history_;
  Planner planner_;
  PlannedShared& shared_;
  std::uint64_t unplanned_requests_ = 0;
  Counts counts_when_planned_;
  LastingSizes lasting_sizes_;
  std::size_t largest_request_ = 0;
  bool was_robbed_ = false;
  bool keeps_pages_ = false;
  std::uint64_t last_fetch_cycle_ = 0;
  std::uint64_t last_active_cycle_ = 0;
  SmallHeap small_;
  PagedHeap large_;
};

}  // namespace warmalloc::internal
