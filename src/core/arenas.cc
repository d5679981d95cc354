#include "core/arenas.h"

#include "options/mapping.h"
#include "strategy/chunk_arena.h"
#include "strategy/mapped/mapped_arena.h"
#include "strategy/pool_arena.h"

namespace warmalloc::internal {

Arenas::Arenas(Context& context) : context_(context), policy_(make_policy(context)) {
  open(context.streams.default_stream(), PoolId::none, Tag{});
}

// The default stream's arena is the first, and has to go last.
Arenas::~Arenas() {
  while (!all_.empty()) all_.pop_back();
}

Arena* Arenas::find(const Timeline& timeline, PoolId pool, Tag tag) const {
  if (pool == PoolId::none && tag == Tag{}) return timeline.arena;
  const auto found = apart_.find(std::tuple(pool, tag, &timeline));
  return found != apart_.end() ? found->second : nullptr;
}

Arena& Arenas::open(const std::shared_ptr<Timeline>& timeline, PoolId pool, Tag tag) {
  Arena& arena = *all_.emplace_back(make(timeline, pool, tag));
  arena.set_tag(tag);
  by_tag_.emplace(tag.name, &arena);
  (arena.is_main() ? timeline->arena : apart_[std::tuple(pool, tag, timeline.get())]) = &arena;
  link_plain_chunks(*timeline, pool);
  return arena;
}

void Arenas::link_plain_chunks(const Timeline& timeline, PoolId pool) {
  Arena* untagged = find(timeline, pool, Tag{});
  if (untagged == nullptr) return;
  untagged->set_plain_chunks(static_cast<ChunkArena*>(find(timeline, pool, {.in_chunks = true})));
}

std::unique_ptr<Arena> Arenas::make(const std::shared_ptr<Timeline>& timeline, PoolId pool, Tag tag) {
  if (pool == PoolId::none && tag == Tag{}) return policy_->open_arena(timeline);
  const bool can_map = context_.memory.page_size() != 0 && may_map_memory(context_.options);
  if (tag.in_chunks) return make_pool_arena(context_, timeline, pool, {.kind = PoolKind::chunks});
  if (pool == PoolId::none) {
    // A tag's memory is mapped whatever the strategy, since only that can sleep.
    if (can_map) return std::make_unique<MappedArena>(context_, timeline, MappedArena::Role::tag);
    return std::make_unique<ChunkArena>(context_, timeline);
  }
  PoolOptions options = pools_.options_of(pool);
  if (!can_map || context_.options.graph_pools != GraphPools::mapped) options.kind = PoolKind::chunks;
  return make_pool_arena(context_, timeline, pool, options);
}

Block* Arenas::take_from_chunks(const Timeline& timeline, PoolId pool, std::size_t size) const {
  for (Arena* arena : of_pool(timeline, pool)) {
    if (Block* block = arena->tag().in_chunks ? arena->take(size) : nullptr) return block;
  }
  return nullptr;
}

// A graph that is being captured would keep a lent block's address, and one that has been may use any free block.
Block* Arenas::take_from_lenders(const Timeline& timeline, PoolId pool, Tag tag, std::size_t size) const {
  if (pool != PoolId::none || context_.frozen()) return nullptr;
  for (const PoolId lender : pools_.lenders()) {
    Arena* arena =
        pools_.may_hold_graphs(lender) ? nullptr : find(timeline, lender, {tag.name, tag.keeps_contents, tag.tier});
    if (Block* block = arena != nullptr ? arena->take(size) : nullptr) return block;
  }
  return nullptr;
}

std::vector<Arena*> Arenas::of_tags(const TagNames& names) const {
  std::vector<Arena*> found;
  for (const TagName name : names) {
    for (auto [entry, end] = by_tag_.equal_range(name); entry != end; ++entry) found.push_back(entry->second);
  }
  return found;
}

std::vector<Arena*> Arenas::of_pool(const Timeline& timeline, PoolId pool) const {
  std::vector<Arena*> found;
  for (const auto& arena : all_) {
    if (arena->pool() == pool && arena->timeline().get() == &timeline) found.push_back(arena.get());
  }
  return found;
}

std::vector<Arena*> Arenas::of_released_pools() const {
  std::vector<Arena*> found;
  for (const auto& arena : all_) {
    const bool is_released = arena->pool() != PoolId::none && !pools_.exists(arena->pool());
    if (is_released && arena->holds_memory()) found.push_back(arena.get());
  }
  return found;
}

// A pool keeps its idle memory through empty_cache, as PyTorch's does. In a shortage it keeps only what a graph may
// use, or a source may have registered.
bool Arenas::may_release_from(const Arena& arena, Occasion occasion) const {
  if (occasion == Occasion::optional && context_.keeps_idle_memory(*arena.timeline())) return false;
  if (!pools_.exists(arena.pool())) return true;
  return occasion == Occasion::shortage && !pools_.may_hold_graphs(arena.pool()) && !pools_.has_source(arena.pool());
}

void Arenas::sweep() {
  Streams& streams = context_.streams;
  for (const auto& timeline : streams.all()) {
    if (timeline->life != Timeline::Life::permanent) streams.reached(*timeline, timeline->fenced);
  }
  std::erase_if(all_, [&](const std::unique_ptr<Arena>& arena) {
    Timeline& timeline = *arena->timeline();
    if (arena->holds_memory()) return false;
    if (!arena->is_main()) return apart_.erase(std::tuple(arena->pool(), arena->tag(), &timeline)) > 0;
    if (timeline.life == Timeline::Life::permanent) return false;
    timeline.arena = nullptr;
    return true;
  });
  by_tag_.clear();
  for (const auto& arena : all_) {
    by_tag_.emplace(arena->tag().name, arena.get());
    link_plain_chunks(*arena->timeline(), arena->pool());
  }
  streams.sweep();
  next_sweep_ = 2 * (streams.all().size() + all_.size()) + kFirstSweep;
}

}  // namespace warmalloc::internal
