// What a heap tells about itself. None of it changes where a block goes.
#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "strategy/mapped/heap.h"
#include "support/invariant.h"

namespace warmalloc::internal {
namespace {

using State = Block::State;

bool is_usable(const Block* block) { return block->state != State::claimed && block->state != State::lost; }

// Visits the tenants of a lease and the free parts between them, lowest first.
template <class Visit>
void for_each_in_lease(const Block& lease, std::span<Block* const> tenants, const Visit& visit) {
  Address address = lease.address;
  const auto visit_free = [&](Address end) {
    if (end > address) visit(BlockInfo{address, end - address, 0, BlockState::free});
  };
  for (auto tenant = std::ranges::lower_bound(tenants, address, {}, &Block::address);
       tenant != tenants.end() && (*tenant)->address < lease.end(); ++tenant) {
    visit_free((*tenant)->address);
    visit(describe(**tenant));
    address = (*tenant)->end();
  }
  visit_free(lease.end());
}

}  // namespace

std::size_t Heap::mapped_bytes() const {
  std::size_t bytes = borrowed_;
  for (const AddressRange& range : ranges_) bytes += pages_.mapped().count(range.range);
  return bytes;
}

// A request goes to its best fit, so a gap serves only the requests that are too large for the gaps that come before.
std::size_t Heap::largest_free() const {
  std::vector<Range> parts;
  gaps().for_each_fit(0, [&](const Block* gap) { return !parts.emplace_back(gap->range()).empty(); });
  const std::vector<Block*> tenants = lessee_ != nullptr ? lessee_->tenants() : std::vector<Block*>();
  for (const Block* leased : leases_) {
    for_each_in_lease(*leased, tenants, [&](const BlockInfo& block) {
      if (block.state == BlockState::free) parts.push_back({block.address, block.address + block.size});
    });
  }
  std::ranges::sort(parts, {}, &Range::begin);
  const auto is_top = [&](Range part) { return context_.ranges_by_end.contains(part.end); };
  std::vector<Range> merged;
  for (const Range part : parts) {
    if (merged.empty() || merged.back().end != part.begin || is_top(merged.back())) merged.push_back(part);
    merged.back().end = part.end;
  }
  const bool top_comes_last = address_space_ <= context_.memory.quota.ceiling();
  std::ranges::sort(merged, {},
                    [&](Range part) { return std::tuple(top_comes_last && is_top(part), part.size(), part.begin); });

  std::size_t largest = 0;
  std::size_t size_before = 0;
  for (const Range gap : merged) {
    const std::size_t mapped = std::min(pages_.mapped().first_gap(gap.begin, 1), gap.end) - gap.begin;
    if (mapped > size_before) largest = mapped;
    size_before = std::max(size_before, gap.size());
  }
  return largest;
}

// A chunk is a run of one heap's blocks that has memory throughout.
void Heap::list(std::vector<ChunkInfo>& chunks) const {
  absl::flat_hash_map<const Heap*, std::vector<Block*>> tenants;
  for (const AddressRange& range : ranges_) {
    const Heap* last = nullptr;
    for (const Block* block = range.anchor->above; block != nullptr; block = block->above) {
      const Heap* heap = block->heap;
      const auto append = [&](const BlockInfo& info) {
        if (std::exchange(last, heap) != heap || chunks.back().address + chunks.back().size != info.address) {
          chunks.push_back({info.address, 0, heap->timeline_.handle, heap->owner_.pool(), {}});
        }
        ChunkInfo& chunk = chunks.back();
        chunk.size += info.size;
        const bool borders_lease = block->state == State::leased || block->below->state == State::leased;
        if (borders_lease && info.state == BlockState::free && !chunk.blocks.empty() &&
            chunk.blocks.back().state == BlockState::free) {
          chunk.blocks.back().size += info.size;
        } else {
          chunk.blocks.push_back(info);
        }
      };
      if (block->state == State::leased) {
        if (!tenants.contains(heap)) tenants[heap] = heap->lessee_->tenants();
        for_each_in_lease(*block, tenants[heap], append);
      } else if (is_free(block)) {
        for (const Range memory : pages_.mapped().overlapping(block->range())) {
          const Range part = intersection(memory, block->range());
          append({part.begin, part.size(), 0, BlockState::free});
        }
      } else if (is_usable(block)) {
        append(describe(*block));
      }
    }
  }
}

void Heap::check() const {
  for (const AddressRange& range : ranges_) {
    Address address = range.range.begin;
    for (const Block* block = range.anchor->above; block != nullptr; block = block->above) {
      expect(block->address == address && block->size > 0 && block->below->above == block, "blocks tile their range");
      address = block->end();
      expect(!is_free(block) || !is_free(block->below) || block->below->heap != block->heap,
             "gaps of one heap are merged");
      expect(!is_free(block) || block->heap->gaps().contains(block), "a gap is indexed");
      expect(address % context_.memory.page_size() == 0 || pages_.mapped().overlaps({address, address + 1}),
             "no two blocks meet inside an unmapped page");
      expect(!is_usable(block) || is_free(block) || pages_.missing(block->range()) == 0,
             "a block has extents throughout");
      const auto is_lost = [](const Extent& extent) { return extent.state == ExtentState::lost; };
      expect(!is_usable(block) || pages_.count(block->range(), is_lost) == 0, "no block lies on a lost extent");
    }
    expect(address == range.range.end, "blocks fill their range");
  }
  gaps().for_each_fit(0, [&](const Block* gap) {
    expect(is_free(gap) && gap->heap == this && gap->arena == &owner_, "only its own gaps are indexed");
    expect(gap->freed_at <= timeline_.now, "no block is freed in the future");
    return true;
  });
}

}  // namespace warmalloc::internal
