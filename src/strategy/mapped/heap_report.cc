// What a heap tells about itself. None of it changes anything.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "strategy/mapped/heap.h"
#include "support/invariant.h"

namespace warmalloc::internal {
namespace {

using State = Block::State;

bool is_usable(const Block* block) {
  return block->state != State::unmapped && block->state != State::claimed && block->state != State::lost;
}

void append(std::vector<BlockInfo>& blocks, const BlockInfo& block, bool merges) {
  if (merges && block.state == BlockState::free && !blocks.empty() && blocks.back().state == BlockState::free) {
    blocks.back().size += block.size;
  } else if (block.size > 0) {
    blocks.push_back(block);
  }
}

}  // namespace

std::size_t Heap::address_space() const {
  std::size_t bytes = 0;
  for (const AddressRange& range : ranges_) bytes += range.range.size();
  return bytes;
}

void Heap::describe_lease(const Block& lease, std::span<Block* const> tenants, std::vector<BlockInfo>& blocks) {
  Address address = lease.address;
  for (auto tenant = std::ranges::lower_bound(tenants, address, {}, &Block::address);
       tenant != tenants.end() && (*tenant)->address < lease.end(); ++tenant) {
    append(blocks, {address, (*tenant)->address - address, 0, BlockState::free}, true);
    blocks.push_back(describe(**tenant));
    address = (*tenant)->end();
  }
  append(blocks, {address, lease.end() - address, 0, BlockState::free}, true);
}

std::size_t Heap::largest_free() const {
  std::size_t largest = free_.largest() != nullptr ? free_.largest()->size : 0;
  if (lessee_ == nullptr) return largest;
  const std::vector<Block*> tenants = lessee_->tenants();
  const auto is_own_free = [&](const Block* block) { return is_free(block) && block->heap == this; };
  for (const Block* lease : leases_) {
    std::vector<BlockInfo> blocks;
    if (is_own_free(lease->below)) blocks.push_back(describe(*lease->below));
    describe_lease(*lease, tenants, blocks);
    if (is_own_free(lease->above)) append(blocks, describe(*lease->above), true);
    for (const BlockInfo& block : blocks) {
      if (block.state == BlockState::free) largest = std::max(largest, block.size);
    }
  }
  return largest;
}

// A chunk is a run of one heap's blocks.
void Heap::list(std::vector<ChunkInfo>& chunks) const {
  absl::flat_hash_map<const Heap*, std::vector<Block*>> tenants;
  for (const AddressRange& range : ranges_) {
    for (const Block* block = range.anchor->above; block != nullptr; block = block->above) {
      if (!is_usable(block)) continue;
      const Heap* heap = block->heap;
      if (!is_usable(block->below) || block->below->heap != heap) {
        chunks.push_back(
            {.address = block->address, .stream = heap->timeline_.handle, .pool = heap->owner_.pool(), .blocks = {}});
      }
      ChunkInfo& chunk = chunks.back();
      chunk.size += block->size;
      if (block->state != State::leased) {
        append(chunk.blocks, describe(*block), block->below->state == State::leased);
        continue;
      }
      if (!tenants.contains(heap)) tenants[heap] = heap->lessee_->tenants();
      describe_lease(*block, tenants[heap], chunk.blocks);
    }
  }
}

void Heap::check() const {
  const PageTable& pages = context_.memory.pages;
  std::size_t holes = 0;
  for (const AddressRange& range : ranges_) {
    Address address = range.range.begin;
    for (const Block* block = range.anchor->above; block != nullptr; block = block->above) {
      expect(block->address == address && block->size > 0 && block->below->above == block, "blocks tile their range");
      address = block->end();
      const bool mergeable = (is_free(block) || is_hole(block)) && block->below->heap == block->heap;
      expect(!mergeable || block->below->state != block->state, "free neighbours of one heap are merged");
      expect(!is_hole(block) || block->heap == this, "a hole belongs to the heap that reserved it");
      expect(!is_free(block) || find_around(block->heap->free_, block->range(), SIZE_MAX) == block,
             "a free block is indexed");
      holes += is_hole(block) ? 1 : 0;

      std::size_t mapped = 0;
      pages.for_each_in(block->range(), [&](Range place, const Extent& extent) {
        const bool counts = is_hole(block) || extent.state != ExtentState::lost;
        mapped += counts ? intersection(place, block->range()).size() : 0;
        return true;
      });
      expect(!is_hole(block) || mapped == 0, "a hole has no extents");
      expect(!is_usable(block) || mapped == block->size, "a block has extents throughout");
    }
    expect(address == range.range.end, "blocks fill their range");
  }
  expect(holes == count_of(holes_.by_size()), "exactly the holes are indexed");
  std::size_t free = 0;
  free_.for_each_fit(0, [&](const Block* block) {
    expect(is_free(block) && block->heap == this && block->arena == &owner_, "only its own free blocks are indexed");
    expect(block->freed_at <= timeline_.now, "no block is freed in the future");
    free += block->size;
    return true;
  });
  expect(free <= held_, "a heap holds its free blocks");
}

}  // namespace warmalloc::internal
