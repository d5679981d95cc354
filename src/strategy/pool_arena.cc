#include "strategy/pool_arena.h"

#include <algorithm>
#include <utility>

#include "strategy/chunk_arena.h"
#include "strategy/mapped/mapped_arena.h"

namespace warmalloc::internal {
namespace {

// It grows in place, so a larger graph extends the memory of a smaller one.
class MappedPoolArena final : public MappedArena {
 public:
  MappedPoolArena(Context& context, std::shared_ptr<Timeline> timeline, PoolId pool)
      : MappedArena(context, std::move(timeline), Role::pool, pool) {}

  bool has_fallbacks() const override { return context().frozen(); }

  Block* take_at(Range range) override {
    Block* block = small().take_at(range, SIZE_MAX);
    return block != nullptr ? block : large().take_at(range, SIZE_MAX);
  }

  Answer grow(std::size_t size, Retry retry) override {
    Block* block = retry.was_refused && context().frozen() ? borrow(heap_for(size), size) : nullptr;
    return block != nullptr ? Answer{.block = block} : MappedArena::grow(size, retry);
  }

 private:
  // A capture cannot move idle extents out of the cache, but it can have them where they are, if they are finished.
  Block* borrow(Heap& heap, std::size_t size) {
    for (Heap* own : {&small(), &large()}) {
      if (Block* block = own->take_backed(size)) return block;
    }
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
        return heap.carve(heap.adopt(block->heap->carve(block, run), Tick{}), {run.begin, run.begin + size});
      }
    }
    return nullptr;
  }
};

// It sizes and cuts its chunks as PyTorch does its segments, so that a MemPool is laid out as its users know it.
class ChunkPoolArena final : public ChunkArena {
 public:
  ChunkPoolArena(Context& context, std::shared_ptr<Timeline> timeline, PoolId pool, const PoolOptions& options)
      : ChunkArena(context, std::move(timeline), pool, options.source), splits_(options.splits) {}

  Block* take(std::size_t size) override {
    if (Block* block = oldest_fit(size)) return cut(block, size);
    return mapped_ != nullptr && context().frozen() ? mapped_->take(size) : nullptr;
  }

  Block* take_at(Range range) override {
    if (Block* block = free_block_around(range)) return cut_with_rest(block, range);
    return mapped_ != nullptr ? mapped_->take_at(range) : nullptr;
  }

  bool has_fallbacks() const override { return !has_source(); }

  // Once refused, it asks for no more than the request needs. A capture cannot release the reserve's extents to make
  // room for a chunk, but it can map them.
  Answer grow(std::size_t size, Retry retry) override {
    if (!retry.was_refused) return add_chunk(size, chunk_size_for(size));
    const bool may_map = context().frozen() && context().memory.reserve.mappable_bytes() > 0 && !tag().in_chunks;
    if (!may_map) return add_chunk(size, size);
    if (mapped_ == nullptr) mapped_ = std::make_unique<MappedPoolArena>(context(), timeline(), pool());
    mapped_->set_tag(tag());
    return mapped_->grow(size, retry);
  }

  Tick idle_until() override {
    return std::max(ChunkArena::idle_until(), mapped_ != nullptr ? mapped_->idle_until() : Tick{});
  }

  std::unique_ptr<Work> release_idle(Eviction which) override {
    auto work = ChunkArena::release_idle(which);
    return work == nullptr && mapped_ != nullptr ? mapped_->release_idle(which) : std::move(work);
  }

  void release_addresses() override {
    if (mapped_ != nullptr) mapped_->release_addresses();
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
  static std::size_t chunk_size_for(std::size_t size) {
    if (size <= kLargestSmall) return 2 * kMiB;
    return size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
  }

  Block* cut(Block* block, std::size_t size) override {
    return cut_with_rest(block, {block->address, block->address + size});
  }

  // A large block takes along a rest that is too small for another large one.
  Block* cut_with_rest(Block* block, Range range) {
    const bool is_rest_useless = range.size() > kLargestSmall && block->end() - range.end <= kLargestSmall;
    return cut_out(block, {range.begin, splits_ && !is_rest_useless ? range.end : block->end()});
  }

  bool splits_;
  std::unique_ptr<MappedPoolArena> mapped_;  // Made only when needed: there can be thousands of pools.
};

}  // namespace

std::unique_ptr<Arena> make_pool_arena(Context& context, std::shared_ptr<Timeline> timeline, PoolId pool,
                                       const PoolOptions& options) {
  if (options.kind == PoolKind::graph) return std::make_unique<MappedPoolArena>(context, std::move(timeline), pool);
  return std::make_unique<ChunkPoolArena>(context, std::move(timeline), pool, options);
}

}  // namespace warmalloc::internal
