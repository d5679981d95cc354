// One stream's memory under the strategy `planned`.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "planning/weight_sizes.h"
#include "strategy/arena.h"
#include "strategy/planned/shared.h"
#include "strategy/planned/small_heaps.h"

namespace warmalloc::internal {

class PlannedArena final : public Arena {
 public:
  PlannedArena(Shared& shared, std::shared_ptr<Timeline> timeline);
  ~PlannedArena() override;

  // For a block of one of these arenas' heaps.
  static PlannedArena& of(const Block& block) { return static_cast<PlannedArena&>(*block.arena); }

  Block* take(std::size_t size) override {
    last_request_ = context().allocations;
    if (size < kSmallestLarge) {
      Block* block = small_.take_cached(size);
      return block != nullptr ? block : take_small(size);
    }
    Block* block = own_track_.take_next(size);
    return block != nullptr ? block : take_large(size);
  }

  void put(Block* block) noexcept override {
    if (block->size >= kSmallestLarge && block->track->put(block)) return;
    if (block->heap != &large_) return small_.put(block);
    large_.put(block);
  }

  Answer grow(std::size_t size, Leeway leeway) override;
  bool can_improvise() const override { return true; }
  void note_pending(Block* block) override;
  void put_finished(Block* block) noexcept override {
    pending_ -= block->size;
    block->heap->put(block, block->freed_at);
  }

  Tick idle_until(Occasion occasion) override;
  void return_borrowed() override;
  std::unique_ptr<Work> release_idle(Release release) override;
  void release_addresses() override;

  bool is_resting() const override;
  bool holds_memory() const override;
  std::size_t largest_free() const override;
  void list(std::vector<ChunkInfo>& chunks) const override;
  void check() const override;

  // The rest is for the strategy's other parts.
  Track& track() { return shared_.is_sharing ? *shared_.joint : own_track_; }
  Heap& large() { return large_; }
  Heap& heap(Heap::Family family);
  std::size_t address_space() const;
  std::size_t idle_bytes() const { return excess(large_.held(), own_track_.history().live()) + small_.idle_bytes(); }
  std::size_t pending_bytes() const { return std::min(pending_, context().pending.bytes()); }
  bool has_unfinished_memory() const;
  bool has_surplus_of_small() const;
  // Whether it has kept nearly every large block that it has asked for, as while a model is loaded.
  bool is_loading() const {
    return large_bytes_booked_ - large_bytes_booked_ / kLoadingPart <= own_track_.history().live();
  }
  void merge_lists() { small_.merge_lists(); }
  // Brings the heaps' own records up to date, for whoever needs to see all idle memory.
  void expose_idle_memory();

 private:
  Block* take_small(std::size_t size);
  Block* take_large(std::size_t size);
  Block* take_unplanned(std::size_t size, bool is_expected);
  void fence_for_peers();
  Block* take_best_fit(std::size_t size);
  Block* book(Block* block);
  Answer grow_small(std::size_t size, Leeway leeway);
  Answer grow_large(std::size_t size, Leeway leeway);
  std::size_t small_allowance() const;
  bool may_release(Occasion occasion) const;

  std::uint64_t last_request_ = 0;  // As the context counts them.
  Track own_track_;
  Shared& shared_;
  SmallHeaps small_;
  Heap large_;
  WeightSizes weight_sizes_;
  std::size_t largest_request_ = 0;
  std::uint64_t large_bytes_booked_ = 0;
  std::size_t pending_ = 0;  // Too high once other streams have taken pending blocks over.
  std::list<PlannedArena*>::iterator among_arenas_;
  std::list<Track*>::iterator among_tracks_;
};

}  // namespace warmalloc::internal
