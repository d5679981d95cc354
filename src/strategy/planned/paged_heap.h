// Best fit in ranges of virtual addresses, with pages behind only part of them.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "placement/range_set.h"
#include "strategy/arena.h"
#include "strategy/free_blocks.h"
#include "strategy/planned/holes.h"

namespace warmalloc::internal {

// Addresses that are free or unmapped throughout, so that mapping `missing` pages would make them one free block.
struct Window {
  Range range;
  std::size_t missing = 0;
};

enum class Pages { any, on_device };

// Blocks tile each range. A free block is wholly mapped; an unmapped one, a *hole*, is made of whole pages. Which pages
// are idle thus follows from the free blocks, and serving a request never looks at a page.
class PagedHeap {
 public:
  PagedHeap(Context& context, Arena& owner) : context_(context), owner_(owner) {}
  ~PagedHeap();
  PagedHeap(const PagedHeap&) = delete;
  PagedHeap& operator=(const PagedHeap&) = delete;

  // These serve from mapped memory, or return null.
  Block* take(std::size_t size) {
    Block* block = free_.best_fit(size);
    return block != nullptr ? carve(block, {block->address, block->address + size}) : nullptr;
  }
  Block* take_highest(std::size_t size);
  Block* take_at(Range range);
  Block* take_outside(std::size_t size, const RangeSet& avoid);

  void put(Block* block) noexcept {
    block->freed_at = owner_.clock()->now;
    merge_into(free_, context_.blocks, block);
  }

  std::optional<Window> window_at(Range range) const;
  // The window outside `avoid` that lacks the fewest pages.
  std::optional<Window> best_window(std::size_t size, const RangeSet& avoid) const;
  // The start of `size` bytes that are all unmapped, and as far as possible from where the heap grows.
  std::optional<Address> vacant_addresses(std::size_t size) const;
  // Reserves `wanted` bytes of addresses, or failing that `needed`. Returns false if there are none to be had.
  bool add_range(std::size_t needed, std::size_t wanted);
  // Maps the ledger's spare pages where the window lacks them, and returns it as a block.
  Block* fill(const Window& window, Leeway leeway);

  // Detaches up to `count` idle pages outside `keep` that the stream has finished with. Returns how many.
  std::size_t evict(std::size_t count, const RangeSet& keep, Pages which, Chores& chores);
  // The same for any idle pages, in bytes.
  std::size_t evict_bytes(std::size_t bytes, Chores& chores);
  // The tick by which the stream will have finished with all idle pages outside `keep`.
  Tick idle_until(const RangeSet& keep) const;

  // Lends out the free memory within `wanted`, with the blocks there that have a slot. Returns what was lent.
  RangeSet lend(const RangeSet& wanted);
  // Ends the loan. `tenants` are the blocks that are live there now, in ascending order.
  void take_back(std::span<Block* const> tenants);

  const std::shared_ptr<StreamClock>& clock() const { return owner_.clock(); }
  void regrant();
  std::size_t mapped_bytes() const { return pages_.size() * page_size(); }
  std::size_t address_space() const;
  std::size_t largest_free() const { return free_.largest() != nullptr ? free_.largest()->size : 0; }
  void list(std::vector<ChunkInfo>& chunks) const;

 private:
  class Unmap;
  struct Reservation {
    Range range;
    Block* anchor = nullptr;  // An empty block at the start, so that every other block has one below it.
  };

  std::size_t page_size() const { return context_.ledger.info().page_size; }
  Range pages_within(Range range) const {
    return {round_up(range.begin, page_size()), round_down(range.end, page_size())};
  }

  Range pages_around(Range range) const {
    return {round_down(range.begin, page_size()), round_up(range.end, page_size())};
  }

  // Cuts `range` out of a block of `index`, and leaves the rest there.
  template <class Index>
  Block* cut(Index& index, Block* block, Range range) {
    BlockPool& blocks = context_.blocks;
    blocks.reserve(2);
    index.erase(block);
    if (range.begin > block->address) {
      block = blocks.split(block, range.begin);
      index.insert(block->below);
    }
    if (range.end < block->end()) index.insert(blocks.split(block, range.end));
    return block;
  }
  Block* carve(Block* block, Range range) { return cut(free_, block, range); }

  std::optional<Window> window_around(const Block* hole, Range range) const;
  Block* map(Block* hole, Leeway leeway);
  void roll_back(Block* hole, Range mapped, Leeway leeway);
  void add_hole(Block* block) noexcept;
  void return_pages(Range range) noexcept;
  template <class Visit>
  void for_each_idle_run(const RangeSet& keep, const Visit& visit) const;
  template <class Visit>
  void for_each_mapped_run(const Visit& visit) const;

  Context& context_;
  Arena& owner_;
  FreeBlocks free_;
  Holes holes_;
  std::vector<Reservation> reservations_;  // In ascending order.
  std::vector<Block*> leases_;             // In ascending order.
  absl::flat_hash_map<Address, Page> pages_;
};

}  // namespace warmalloc::internal
