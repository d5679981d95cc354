#include "strategy/pool_arena.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "strategy/chunk_arena.h"
#include "strategy/mapped/private_arena.h"

namespace warmalloc::internal {
namespace {

// It grows in place, a page at a time, so a larger graph extends the memory of a smaller one.
class MappedPoolArena final : public PrivateArena {
 public:
  using PrivateArena::PrivateArena;

  // Best fit, but the free end of the heap comes last. It can grow, and a block that stays there would cut it off.
  Block* take(std::size_t size) override {
    Heap& heap = heap_for(size);
    Block* inner = nullptr;
    heap.free_blocks().for_each_fit(size, [&](Block* block) {
      if (!is_hole(block->above)) inner = block;
      return inner == nullptr;
    });
    return inner != nullptr ? heap.carve(inner, {inner->address, inner->address + size}) : heap.take(size);
  }

  bool can_improvise() const override { return context().frozen(); }

  Block* take_at(Range range) override {
    Block* block = small().take_at(range, SIZE_MAX);
    return block != nullptr ? block : large().take_at(range, SIZE_MAX);
  }

  Answer grow(std::size_t size, Leeway leeway) override {
    Heap& heap = heap_for(size);
    if (leeway.is_short && context().frozen() && borrow(heap, size)) return {};
    const RangeSet nothing;
    WindowSearch search(context(), heap, size, Reach::finished, nothing);
    search.try_holes(heap, kMostCandidates);
    if (!search.best()) return {.work = add_range_for(context(), heap, size, &heap == &small())};

    // A capture cannot trade the reserve's extents for smaller ones.
    const Memory& memory = context().memory;
    const bool fills_out = context().frozen() && leeway.is_short;
    const std::size_t unit = std::max(memory.page_size(), fills_out ? std::bit_ceil(memory.reserve.largest()) : 0);
    auto remap = std::make_unique<Remap>(context());
    remap->claim(heap, *search.best(), unit);
    remap->back(std::max(memory.page_size(), context().tuning.known_extent), false, std::identity());
    return {.work = std::move(remap)};
  }

  std::unique_ptr<Work> release_idle(Release release) override {
    auto remap = std::make_unique<Remap>(context());
    evict(*remap, release.bytes, release.unfinished_too);
    remap->release();
    remap->synchronize_first();
    return remap->extents_evicted() > 0 ? std::move(remap) : nullptr;
  }

 private:
  // A capture cannot move idle extents out of the cache, but it can have them where they are, if they are finished.
  bool borrow(Heap& heap, std::size_t size) {
    for (const auto& [end, range] : context().ranges_by_end) {
      if (range.home->family() != Heap::Family::large) continue;
      for (Block* block = range.anchor->above; block != nullptr; block = block->above) {
        if (!is_free(block) || block->heap->family() != Heap::Family::large) continue;
        if (block->size < size || block->freed_at > block->heap->timeline().done) continue;
        Range run;
        context().memory.pages.for_each_movable(block->range(), [&](Range place, const Extent& extent) {
          if (extent.state == ExtentState::asleep) return true;
          run = {place.begin, place.end == run.begin ? run.end : place.end};
          return run.size() < size;
        });
        if (run.size() < size) continue;
        heap.adopt(block->heap->carve(block, run), Tick{});
        return true;
      }
    }
    return false;
  }
};

// Each miss takes a plain chunk of just its size.
class ChunkPoolArena final : public ChunkArena {
 public:
  using ChunkArena::ChunkArena;

  Block* take(std::size_t size) override {
    Block* block = ChunkArena::take(size);
    return block == nullptr && mapped_ != nullptr && context().frozen() ? mapped_->take(size) : block;
  }

  Block* take_at(Range range) override {
    Block* block = ChunkArena::take_at(range);
    return block == nullptr && mapped_ != nullptr ? mapped_->take_at(range) : block;
  }

  // A capture cannot release the reserve's extents to make room for a chunk, but it can map them.
  bool can_improvise() const override { return context().frozen() && context().memory.reserve.mappable_bytes() > 0; }

  Answer grow(std::size_t size, Leeway leeway) override {
    if (!leeway.is_short || !can_improvise()) return add_chunk(size, size);
    if (mapped_ == nullptr) mapped_ = std::make_unique<MappedPoolArena>(context(), timeline(), pool());
    mapped_->set_tag(tag());
    return mapped_->grow(size, leeway);
  }

  Tick idle_until(Occasion occasion) override {
    return std::max(ChunkArena::idle_until(occasion), mapped_ != nullptr ? mapped_->idle_until(occasion) : Tick{});
  }

  std::unique_ptr<Work> release_idle(Release release) override {
    auto work = ChunkArena::release_idle(release);
    return work == nullptr && mapped_ != nullptr ? mapped_->release_idle(release) : std::move(work);
  }

  bool holds_memory() const override {
    return ChunkArena::holds_memory() || (mapped_ != nullptr && mapped_->holds_memory());
  }

  std::size_t largest_free() const override {
    return std::max(ChunkArena::largest_free(), mapped_ != nullptr && context().frozen() ? mapped_->largest_free() : 0);
  }

  void list(std::vector<ChunkInfo>& chunks) const override {
    ChunkArena::list(chunks);
    if (mapped_ != nullptr) mapped_->list(chunks);
  }

  void check() const override {
    ChunkArena::check();
    if (mapped_ != nullptr) mapped_->check();
  }

 private:
  std::unique_ptr<MappedPoolArena> mapped_;  // Made only when needed: there can be thousands of pools.
};

}  // namespace

std::unique_ptr<Arena> make_pool_arena(Context& context, std::shared_ptr<Timeline> timeline, PoolId pool,
                                       PoolKind kind) {
  if (kind == PoolKind::graph) return std::make_unique<MappedPoolArena>(context, std::move(timeline), pool);
  return std::make_unique<ChunkPoolArena>(context, std::move(timeline), pool);
}

}  // namespace warmalloc::internal
