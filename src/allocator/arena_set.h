// Which arena serves which stream, private pools included.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "allocator/streams.h"
#include "strategy/arena.h"
#include "warmalloc/allocator.h"

namespace warmalloc::internal {

class ArenaSet {
 public:
  struct Entry {
    std::unique_ptr<Arena> arena;
    PoolId pool = PoolId::none;
  };

  ArenaSet(Context& context, Policy& policy) : context_(context), policy_(policy) {}
  ~ArenaSet();
  ArenaSet(const ArenaSet&) = delete;
  ArenaSet& operator=(const ArenaSet&) = delete;

  // The private pool that a request on `stream` goes to, if any.
  PoolId pool_for(Stream stream) const;
  Arena* find(const Timeline& timeline, PoolId pool) const;
  Arena& open(const std::shared_ptr<Timeline>& timeline, PoolId pool);
  // Closes the arenas that hold no memory, but for those that a permanent stream will want again.
  void sweep();

  const std::vector<Entry>& entries() const { return entries_; }
  // A graph may use its pool's free blocks at every launch, so they are idle only once the pool is released.
  bool may_release_from(const Entry& entry) const { return !pools_.contains(entry.pool); }

  // These throw Error(invalid_argument) for a pool that does not exist or is in the wrong state.
  PoolId create_pool();
  void begin_capture(PoolId pool, Allocator::StreamFilter filter);
  void end_capture(PoolId pool);
  void release_pool(PoolId pool);
  void begin_routing(PoolId pool, Allocator::StreamFilter filter);
  void end_routing(PoolId pool);
  bool has_routes() const { return !captures_.empty(); }
  bool capture_open() const { return std::ranges::any_of(captures_, &Capture::freezes); }

 private:
  struct Capture {
    PoolId pool = PoolId::none;
    Allocator::StreamFilter filter;
    bool freezes = true;
  };

  void require_pool(PoolId pool) const;

  Context& context_;
  Policy& policy_;
  std::vector<Entry> entries_;
  absl::flat_hash_set<PoolId> pools_;
  std::vector<Capture> captures_;
  std::uint64_t last_pool_ = 0;
};

}  // namespace warmalloc::internal
