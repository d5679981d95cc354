// Which arena serves which stream in which pool, under which tag.
#pragma once

#include <cstddef>
#include <memory>
#include <tuple>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "core/pools.h"
#include "core/tags.h"
#include "strategy/arena.h"

namespace warmalloc::internal {

class Arenas {
 public:
  // Opens the default stream's arena.
  explicit Arenas(Context& context);
  ~Arenas();
  Arenas(const Arenas&) = delete;
  Arenas& operator=(const Arenas&) = delete;

  Policy& policy() const { return *policy_; }
  Pools& pools() { return pools_; }
  const Pools& pools() const { return pools_; }
  // Oldest first. Only a sweep takes any away.
  const std::vector<std::unique_ptr<Arena>>& all() const { return all_; }

  Arena* find(const Timeline& timeline, PoolId pool, Tag tag) const;
  Arena& find_or_open(const std::shared_ptr<Timeline>& timeline, PoolId pool, Tag tag) {
    Arena* found = find(*timeline, pool, tag);
    return found != nullptr ? *found : open(timeline, pool, tag);
  }
  // A free block of the plain chunks that other requests to the same pool have asked for, under any tag. Or null.
  Block* take_from_chunks(const Timeline& timeline, PoolId pool, std::size_t size) const;
  // For a request outside the pools that has been refused: a free block of a pool that lends, or null.
  Block* take_from_lenders(const Timeline& timeline, PoolId pool, Tag tag, std::size_t size) const;
  // One for each tag that has been used there.
  std::vector<Arena*> of_pool(const Timeline& timeline, PoolId pool) const;
  // Oldest first within each tag.
  std::vector<Arena*> of_tags(const TagNames& names) const;
  // Those that still hold memory.
  std::vector<Arena*> of_released_pools() const;
  // Whether the arena's idle memory may go back to the driver.
  bool may_release_from(const Arena& arena, Occasion occasion) const;

  // Streams and pools come and go. Sweeping each time that their number has doubled keeps both memory and time linear.
  bool sweep_is_due() const { return context_.streams.all().size() + all_.size() >= next_sweep_; }
  // Closes the arenas that hold no memory, but for those that a permanent stream will want again, and forgets the
  // streams that nothing refers to. No work may be running.
  void sweep();

 private:
  static constexpr std::size_t kFirstSweep = 16;

  Arena& open(const std::shared_ptr<Timeline>& timeline, PoolId pool, Tag tag);
  std::unique_ptr<Arena> make(const std::shared_ptr<Timeline>& timeline, PoolId pool, Tag tag);
  // Brings Arena::plain_chunks up to date, after an arena has been opened or closed.
  void link_plain_chunks(const Timeline& timeline, PoolId pool);

  Context& context_;
  std::unique_ptr<Policy> policy_;
  Pools pools_{context_.captured_pools};
  std::vector<std::unique_ptr<Arena>> all_;
  absl::flat_hash_map<std::tuple<PoolId, Tag, const Timeline*>, Arena*> apart_;  // Those of pools and tags.
  absl::btree_multimap<TagName, Arena*> by_tag_;
  std::size_t next_sweep_ = kFirstSweep;
};

}  // namespace warmalloc::internal
