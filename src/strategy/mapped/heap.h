// Best fit in ranges of virtual addresses, with memory behind only part of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "placement/free_blocks.h"
#include "placement/holes.h"
#include "strategy/arena.h"
#include "strategy/mapped/recent_frees.h"

namespace warmalloc::internal {

// Who has the heap's leased addresses, and so knows which blocks are live there.
class Lessee {
 public:
  // In ascending order.
  virtual std::vector<Block*> tenants() const = 0;

 protected:
  ~Lessee() = default;
};

// One stream's blocks of one family. Blocks tile each range of addresses. A free block is wholly mapped; an unmapped
// one, a *hole*, is made of whole pages. Which extents are idle thus follows from the free blocks, and serving a
// request never looks at an extent.
//
// Heaps of one family take free blocks over from each other, so a block's neighbours may be another stream's. Only
// blocks of one heap merge.
class Heap {
 public:
  enum class Family : std::uint8_t { tiny, small, large, pool };

  Heap(Context& context, Arena& owner, Family family)
      : context_(context), timeline_(*owner.timeline()), owner_(owner), family_(family) {}
  ~Heap();
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  Arena& owner() const { return owner_; }
  Timeline& timeline() const { return timeline_; }
  Family family() const { return family_; }
  bool shares_with(const Heap& other) const {
    return this == &other || (family_ == other.family_ && family_ != Family::pool);
  }
  const FreeBlocks& free_blocks() const { return free_; }
  const Holes& holes() const { return holes_; }

  // These serve from its free blocks, or return null.
  Block* take(std::size_t size) {
    Block* block = free_.best_fit(size);
    return block != nullptr ? carve(block, {block->address, block->address + size}) : nullptr;
  }
  Block* take_highest(std::size_t size);
  Block* take_at(Range range, std::size_t most_candidates);
  Block* take_outside(std::size_t size, const RangeSet& avoid);
  Block* carve(Block* block, Range range) { return cut_from(free_, context_.blocks, block, range); }

  // Both return the free block that it has become part of.
  Block* put(Block* block) noexcept { return put(block, timeline_.now); }
  Block* put(Block* block, Tick freed_at) noexcept {
    block->freed_at = freed_at;
    if (recent_frees_ != nullptr && freed_at > timeline_.done) recent_frees_->note(block->range(), freed_at);
    return merge_into(free_, context_.blocks, block);
  }
  bool is_home_of(const Block* block) const { return context_.range_at(block->address)->home == this; }
  // Takes over a block that is in no index, from whichever heap has it. This stream may use it from `freed_at` on.
  Block* adopt(Block* block, Tick freed_at) noexcept;
  // Hands the finished free blocks that lie in other heaps' ranges back to those heaps.
  void return_borrowed();

  // From now on it knows which parts of a free block its stream has finished with.
  void log_frees() {
    if (recent_frees_ == nullptr) recent_frees_ = std::make_unique<RecentFrees>(timeline_.now);
  }
  const RecentFrees* recent_frees() const { return recent_frees_.get(); }
  // The parts of its free blocks that its stream may still be using, if it knows them.
  std::optional<RangeSet> unfinished_parts() const {
    return recent_frees_ != nullptr ? recent_frees_->after(timeline_.done) : std::nullopt;
  }

  // Takes `range`, which is all free blocks of this heap and holes, out of reach. `first` has its start.
  Block* claim(Block* first, Range range);
  // Ends the claim, with the block as the page table now has it. Returns the highest free block that results, if any.
  Block* restore(Block* block) noexcept;

  // Lends out the free memory within `wanted`, with the blocks there that have a slot. Returns what was lent.
  RangeSet lend(const RangeSet& wanted, const Lessee& lessee);
  void take_back();

  void add_range(Range range);
  void release_empty_ranges();
  // Lowest first.
  std::span<const AddressRange> ranges() const { return ranges_; }
  std::size_t address_space() const;

  // The bytes of its blocks, live or not, wherever they lie.
  std::size_t held() const { return held_; }
  bool holds_memory() const;
  // The tick by which the stream will have finished with all that stands in the way of releasing idle extents.
  Tick idle_until() const;
  std::size_t largest_free() const;
  // Lists what lies in its ranges, whoever has it.
  void list(std::vector<ChunkInfo>& chunks) const;
  void check() const;

 private:
  void add_hole(Block* block) noexcept;
  static void describe_lease(const Block& lease, std::span<Block* const> tenants, std::vector<BlockInfo>& blocks);

  Context& context_;
  Timeline& timeline_;
  std::unique_ptr<RecentFrees> recent_frees_;
  FreeBlocks free_;
  Arena& owner_;
  Family family_;
  std::size_t held_ = 0;
  Holes holes_;
  std::vector<AddressRange> ranges_;
  const Lessee* lessee_ = nullptr;
  std::vector<Block*> leases_;  // In ascending order.
};

}  // namespace warmalloc::internal
