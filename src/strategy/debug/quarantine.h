// Poisons freed blocks, holds them back from reuse, and reports those whose poison has been written over.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "device/nvtx.h"
#include "strategy/arena.h"
#include "strategy/debug/place.h"

namespace warmalloc::internal {

// A block's *redzone* is its part beyond the requested bytes. It is poisoned when the block is handed out, and the rest
// when it is freed. Where poison cannot be written safely, that part of the block goes unchecked.
class Quarantine {
 public:
  explicit Quarantine(Context& context);

  void note_allocated(Block* block);
  void note_freed(const Block& block) { records_.at(block.address).freed = Place::here(); }
  // Takes a freed block that only its own stream may still use. `may_queue` is false if that stream may be gone. The
  // block comes back through its arena's `put`, in the state `cached`.
  void hold(Block* block, bool may_queue);

  // Checks and gives back the older half of the blocks. Null unless the quarantine is full.
  std::unique_ptr<Work> make_room();
  // The same for all, after a wait for the whole device. Null if there are none.
  std::unique_ptr<Work> end();

 private:
  class Check;

  struct Record {
    Block* block = nullptr;
    Address poisoned_from = 0;  // From here to the block's end, once its stream has reached `poisoned_at`.
    Tick poisoned_at{};
    Place made;
    Place freed;
    std::optional<nvtx::Bounds> bounds;
  };
  using Records = std::map<Address, Record>;

  bool poison(Record& record, Address from);
  bool is_mapped(const Block& block) const;
  // Whether the quarantine holds more than its limit divided by `divisor`.
  bool exceeds(std::size_t divisor) const;

  Context& context_;
  Records records_;          // Of the live blocks and the held ones.
  std::deque<Block*> held_;  // Oldest first.
  std::size_t held_bytes_ = 0;
};

}  // namespace warmalloc::internal
