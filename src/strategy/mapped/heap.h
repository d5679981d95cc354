// Placement: best fit over ranges of virtual addresses, as if every page were mapped.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "strategy/arena.h"
#include "strategy/mapped/gaps.h"

namespace warmalloc::internal {

// The plan that has leased addresses from a heap. Only the plan knows which blocks are live there: its *tenants*.
class Lessee {
 public:
  // In ascending order.
  virtual std::vector<Block*> tenants() const = 0;

 protected:
  ~Lessee() = default;
};

// One arena's blocks of one size class. Blocks tile each range of addresses, and the free ones are *gaps*. A gap may
// have memory behind all, some or none of it: the page table knows, and the choice of a gap does not depend on it.
//
// Heaps of one family take gaps over from each other, so a block's neighbours may be another stream's. Only gaps of one
// heap merge. Two blocks never meet inside an unmapped page, so whoever claims a page to map it can claim all of it.
class Heap {
 public:
  // A pool's or a tag's heaps are `isolated`: they take over no addresses, and give none up.
  enum class Family : std::uint8_t { small, large, isolated };

  Heap(Context& context, Arena& owner, Family family, std::size_t tail = 0)
      : context_(context), timeline_(*owner.timeline()), owner_(owner), family_(family), tail_(tail) {}
  ~Heap();
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  Arena& owner() const { return owner_; }
  Timeline& timeline() const { return timeline_; }
  Family family() const { return family_; }
  bool trades_with(const Heap& other) const {
    return this == &other || (family_ == other.family_ && family_ != Family::isolated);
  }
  const FreeBlocks& gaps() const { return gaps_.all(); }

  // The smallest gap that fits, and the lowest among equals. In a heap with fewer addresses than the device has memory,
  // the gap at the top of a range comes last whatever its size. Under expandable segments that gap would be far larger,
  // and choosing it would grow the heap while another gap lay idle.
  Block* best_fit(std::size_t size) const {
    Block* gap = gaps_.best_fit(size);
    const bool may_have_rival = gap != nullptr && gap->above == nullptr && 2 * gap->size < address_space_;
    return may_have_rival ? inner_fit_or(gap, size) : gap;
  }

  // The further page that the tail of a block needs, if the block ends at `end`, in `gap` or just below it. Mostly the
  // tail lies in the block's own last page, and then the result is empty.
  Range tail_page(const Block* gap, Address end) const;
  bool lacks_tail(const Block* gap, Address end) const;
  // The same page for the block below `gap`, if there is one.
  Range tail_page_in(const Block* gap) const {
    return gap->below->size > 0 && !is_free(gap->below) ? tail_page(gap, gap->address) : Range{};
  }

  // The three `take` functions return null unless the addresses that they choose, and their tail, have memory already.
  // Takes the start of the best fit.
  [[gnu::always_inline]] Block* take(std::size_t size) {
    Block* gap = best_fit(size);
    if (gap == nullptr || !is_backed(gap, {gap->address, gap->address + size})) return nullptr;
    context_.blocks.reserve(1);
    gaps_.erase(gap);
    if (gap->size > size) gaps_.insert(context_.blocks.split(gap, gap->address + size));
    return gap;
  }
  // A detour: takes from the smallest gap in which enough memory lies in one piece.
  Block* take_backed(std::size_t size);
  // Takes `range`, if it lies in one of the `most_gaps` smallest gaps that could hold it.
  Block* take_at(Range range, std::size_t most_gaps);

  // Cuts `range` out of a gap.
  Block* carve(Block* gap, Range range) { return cut_from(gaps_, context_.blocks, gap, range); }

  // Frees a block, and returns the gap that it has become part of.
  Block* put(Block* block) noexcept {
    is_loading_ = false;
    return put(block, timeline_.now);
  }
  Block* put(Block* block, Tick freed_at) noexcept {
    block->freed_at = freed_at;
    newest_free_ = std::max(newest_free_, freed_at);
    // The padding above lies in this block's last extent, which could neither move nor be replaced while that stayed.
    for (Block* neighbour : {block->below, block->above}) {
      if (neighbour != nullptr && neighbour->state == Block::State::padding) [[unlikely]] {
        merge_into(neighbour->heap->gaps_, context_.blocks, neighbour);
      }
    }
    return merge_into(gaps_, context_.blocks, block);
  }
  // Takes over a block that is in no index, from whichever heap has it. This stream may use it from `freed_at` on.
  Block* adopt(Block* block, Tick freed_at) noexcept;
  // Hands the finished gaps that lie in other heaps' ranges back to those heaps.
  void return_borrowed();
  // Where an extent lies partly in an unfinished gap of this heap and partly in a finished gap of another, takes the
  // other part over, so that the extent can be claimed before the wait. Otherwise a thread that kept reusing the
  // unfinished gap would pin the extent.
  void gather_split_extents();
  // Whether no block has been freed since the heap's extents last changed, as while a model is loaded.
  bool is_loading() const { return is_loading_; }

  // Takes a part of a gap out of reach, while its extents change.
  Block* claim(Block* gap, Range range);
  // Claims one of the blocks that `restore` has found on lost extents. Null if there is none.
  Block* claim_lost() { return lost_ != nullptr ? std::exchange(lost_, lost_->link) : nullptr; }
  // Ends the claim: the block becomes gaps, cut where the page table now has memory and where not. Returns the gap that
  // has `address`, if any.
  Block* restore(Block* block, Address address = 0) noexcept;

  // Hands the gaps within `wanted` to a plan, with the blocks there that have a slot. Returns the addresses leased.
  RangeSet lease(const RangeSet& wanted, const Lessee& lessee);
  void end_lease();

  void add_range(Range range);
  void release_empty_ranges();
  // Lowest first.
  std::span<const AddressRange> ranges() const { return ranges_; }
  std::size_t address_space() const { return address_space_; }

  // The gaps that hold a whole extent, or might once they and their neighbours were back in one heap.
  std::vector<Block*> idle_gaps();
  // The `most` largest gaps that could hold an extent, largest first.
  std::vector<Block*> largest_gaps(std::size_t most) const;
  // Makes `idle_gaps` examine a gap again, because the extents beneath it have changed.
  void note_changed(Block* gap) noexcept { gaps_.note_changed(gap); }
  // The tick by which the stream will have finished with all of idle_gaps.
  Tick idle_until();
  // The tick of the heap's newest free. It is never before `idle_until`, and takes no search.
  Tick newest_free() const { return newest_free_; }

  // The memory in the heap's ranges, whichever heap has the blocks there, and what it has borrowed.
  std::size_t mapped_bytes() const;
  bool holds_memory() const;
  std::size_t largest_free() const;
  // Lists what lies in the heap's ranges, whichever heap has it.
  void list(std::vector<ChunkInfo>& chunks) const;
  void check() const;

 private:
  Heap& home_of(const Block* block) const { return *context_.range_at(block->address)->home; }
  // A pool replaces no extent, so there a block may as well use part of an oversize one.
  const RangeSet& usable() const { return owner_.pool() != PoolId::none ? pages_.mapped() : pages_.in_cells(); }
  bool is_backed(const Block* gap, Range range) {
    return pages_.in_cells().contains({range.begin, range.end + tail_}, cells_hint_) ||
           (pages_.in_cells().contains(range, cells_hint_) && !lacks_tail(gap, range.end));
  }
  Block* inner_fit_or(Block* top, std::size_t size) const;
  bool is_empty(const AddressRange& range) const;

  Context& context_;
  const PageTable& pages_ = context_.memory.pages;
  std::size_t cells_hint_ = 0;
  bool is_loading_ = true;
  Tick newest_free_{};
  Timeline& timeline_;
  std::size_t address_space_ = 0;
  mutable Gaps gaps_;  // Visiting the gaps brings their index up to date.
  Arena& owner_;
  Family family_;
  std::size_t tail_;          // The bytes after each block that have memory too. See kTail.
  std::size_t borrowed_ = 0;  // The bytes of this heap's blocks that lie in other heaps' ranges.
  std::vector<AddressRange> ranges_;
  Block* lost_ = nullptr;  // A list.
  const Lessee* lessee_ = nullptr;
  std::vector<Block*> leases_;  // In ascending order.
};

}  // namespace warmalloc::internal
