#include "allocator/arena_set.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "strategy/private_arena.h"

namespace warmalloc::internal {
namespace {

[[noreturn]] void reject(PoolId pool, const char* problem) {
  throw Error(ErrorCode::invalid_argument, absl::StrFormat("pool %d %s", static_cast<std::uint64_t>(pool), problem));
}

}  // namespace

// The default stream's arena is the first, and has to go last.
ArenaSet::~ArenaSet() {
  while (!entries_.empty()) entries_.pop_back();
}

PoolId ArenaSet::pool_for(Stream stream) const {
  // The innermost capture wins.
  for (auto capture = captures_.rbegin(); capture != captures_.rend(); ++capture) {
    if (capture->filter(stream)) return capture->pool;
  }
  return PoolId::none;
}

Arena* ArenaSet::find(const Timeline& timeline, PoolId pool) const {
  if (pool == PoolId::none) return timeline.arena;
  for (const Entry& entry : entries_) {
    if (entry.pool == pool && entry.arena->clock().get() == &timeline) return entry.arena.get();
  }
  return nullptr;
}

Arena& ArenaSet::open(const std::shared_ptr<Timeline>& timeline, PoolId pool) {
  entries_.push_back(
      {pool == PoolId::none ? policy_.open_arena(timeline) : make_private_arena(context_, timeline), pool});
  if (pool == PoolId::none) timeline->arena = entries_.back().arena.get();
  return *entries_.back().arena;
}

void ArenaSet::sweep() {
  std::erase_if(entries_, [](const Entry& entry) {
    Timeline& timeline = timeline_of(entry.arena->clock());
    if (entry.arena->holds_memory()) return false;
    if (entry.pool != PoolId::none) return true;
    if (timeline.life == Timeline::Life::permanent) return false;
    timeline.arena = nullptr;
    return true;
  });
}

PoolId ArenaSet::create_pool() { return *pools_.insert(PoolId{++last_pool_}).first; }

void ArenaSet::require_pool(PoolId pool) const {
  if (!pools_.contains(pool)) reject(pool, "does not exist: it was never created, or has been released");
}

void ArenaSet::begin_capture(PoolId pool, Allocator::StreamFilter filter) {
  require_pool(pool);
  if (!filter) reject(pool, "cannot begin a capture with an empty stream filter");
  if (std::any_of(captures_.begin(), captures_.end(),
                  [&](const Capture& it) { return it.pool == pool && it.freezes; })) {
    reject(pool, "already has a capture open; call end_capture first");
  }
  captures_.push_back({pool, std::move(filter)});
}

void ArenaSet::end_capture(PoolId pool) {
  require_pool(pool);
  if (std::erase_if(captures_, [&](const Capture& it) { return it.pool == pool && it.freezes; }) == 0) {
    reject(pool, "has no capture open");
  }
}

void ArenaSet::begin_routing(PoolId pool, Allocator::StreamFilter filter) {
  require_pool(pool);
  if (!filter) reject(pool, "cannot be routed to with an empty stream filter");
  captures_.push_back({pool, std::move(filter), false});
}

void ArenaSet::end_routing(PoolId pool) {
  require_pool(pool);
  const auto route = std::find_if(captures_.rbegin(), captures_.rend(),
                                  [&](const Capture& it) { return it.pool == pool && !it.freezes; });
  if (route == captures_.rend()) reject(pool, "has no route open");
  captures_.erase(std::next(route).base());
}

void ArenaSet::release_pool(PoolId pool) {
  require_pool(pool);
  std::erase_if(captures_, [&](const Capture& it) { return it.pool == pool; });
  pools_.erase(pool);
}

}  // namespace warmalloc::internal
