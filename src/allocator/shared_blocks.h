// Blocks that more streams than their own have used.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "allocator/streams.h"

namespace warmalloc::internal {

// Such a block is *pending* from its free until each of those streams has finished the work queued before it.
class SharedBlocks {
 public:
  explicit SharedBlocks(Streams& streams) : streams_(streams) {}

  void add_use(Block* block, const std::shared_ptr<Timeline>& timeline);
  bool is_shared(const Block* block) const { return uses_.contains(block); }

  template <class Visit>
  void for_each_use(const Block* block, const Visit& visit) const {
    if (const auto entry = uses_.find(block); entry != uses_.end()) {
      for (const auto& timeline : entry->second) visit(*timeline);
    }
  }

  // The block has been freed. Fences its other streams, and holds it back from its arena.
  void hold(Block* block);
  // Returns to their arenas the blocks that their streams have finished with.
  void reclaim() noexcept {
    if (!queues_.empty()) reclaim_slow();
  }

  // For each stream, what the oldest pending block waits for.
  std::vector<Ticket> oldest_tickets() const;
  // For each stream, what the newest waits for.
  std::vector<Ticket> newest_tickets() const;
  std::size_t pending_bytes() const { return pending_bytes_; }
  std::size_t pending_bytes_of(const Arena& arena) const;

 private:
  struct Wait {
    Tick tick = 0;
    Block* block = nullptr;
  };
  // One queue a stream, so that a stream that is stuck holds up no other's blocks.
  struct Queue {
    std::shared_ptr<Timeline> timeline;
    std::deque<Wait> waits;
  };

  void reclaim_slow() noexcept;

  Streams& streams_;
  // For a pending block, the streams that it still waits for.
  absl::flat_hash_map<const Block*, absl::InlinedVector<std::shared_ptr<Timeline>, 2>> uses_;
  std::vector<Queue> queues_;
  std::size_t pending_bytes_ = 0;
};

}  // namespace warmalloc::internal
