// Blocks that more streams than their own have used.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "placement/block.h"
#include "streams/streams.h"

namespace warmalloc::internal {

// Such a block is *pending* from its free until each of those streams has finished the work queued before it.
class PendingBlocks {
 public:
  explicit PendingBlocks(Streams& streams) : streams_(streams) {}

  void add_use(Block* block, const std::shared_ptr<Timeline>& timeline);
  bool is_shared(const Block* block) const { return uses_.contains(block); }
  // The other streams that use a live block, or what a pending one still waits for.
  std::span<const Ticket> uses_of(const Block* block) const;

  // The block has been freed. Fences its other streams, and holds it back from its arena.
  void hold(Block* block);
  // Hands out the blocks that their streams have finished with.
  void reclaim(absl::FunctionRef<void(Block*)> give_back) noexcept {
    if (!queues_.empty() || let_go_ != nullptr) reclaim_slow(give_back);
  }
  // Lets go of a pending block, whose next user has been made to wait for all its uses.
  void forget(Block* block);

  // Another process has opened the live block. If it is freed, it stays pending until `let_go` too has been called.
  void keep(Block* block);
  void let_go(Block* block) noexcept;
  bool is_kept(const Block* block) const { return kept_.contains(block); }

  // Visits pending blocks until `visit` returns false: the oldest `most` of each stream. A block may come up twice.
  void for_each(std::size_t most, absl::FunctionRef<bool(Block*)> visit) const;
  // For each stream, what the oldest pending block waits for.
  std::vector<Ticket> oldest_tickets() const;
  // For each stream, what the newest waits for.
  std::vector<Ticket> newest_tickets() const;
  std::size_t bytes() const { return bytes_; }
  std::size_t kept_bytes() const;
  // Whether waiting for streams could bring a block back. One that is kept comes back only when it is closed.
  bool awaits_streams() const { return !queues_.empty(); }
  void check() const;

 private:
  struct Wait {
    Tick tick{};
    Block* block = nullptr;
  };
  // One queue a stream, so that a stream that is stuck holds up no other's blocks. None is empty.
  struct Queue {
    std::shared_ptr<Timeline> timeline;
    std::deque<Wait> waits;
  };

  std::vector<Queue>::iterator queue_of(const std::shared_ptr<Timeline>& timeline);
  void reclaim_slow(absl::FunctionRef<void(Block*)> give_back) noexcept;

  Streams& streams_;
  absl::flat_hash_map<const Block*, absl::InlinedVector<Ticket, 2>> uses_;
  std::vector<Queue> queues_;
  std::size_t next_to_poll_ = 0;
  absl::flat_hash_set<const Block*> kept_;
  Block* let_go_ = nullptr;  // A list of those that wait for nothing but the next `reclaim`.
  std::size_t bytes_ = 0;
};

}  // namespace warmalloc::internal
