// The live blocks of a pool at one moment. torch.compile's graphs form a tree in one pool, and a replay allocates
// nothing. So before it captures a new branch, it restores the blocks that were live where the branch begins.
#pragma once

#include <algorithm>
#include <memory>
#include <unordered_set>
#include <utility>

#include "backend.h"
#include "blocks.h"
#include "pool.h"
#include "versions.h"

namespace warmalloc::pytorch {

class Checkpoint final : public caching::AllocatorState {
 public:
  explicit Checkpoint(std::shared_ptr<Pool> pool)
      : pool_(std::move(pool)), blocks_(backend->blocks().members_of(*pool_)) {}

  // Whether its blocks are exactly these.
  bool holds(const std::unordered_set<void*>& pointers) const {
    return pointers.size() == blocks_.size() &&
           std::ranges::all_of(pointers, [&](void* pointer) { return blocks_.count(pointer) > 0; });
  }

  // Frees the pool's present blocks and allocates those of the checkpoint.
  caching::CheckpointDelta restore() const {
    caching::CheckpointDelta delta;
    for (const auto& [pointer, block] : backend->blocks().members_of(*pool_)) {
      backend->free(pointer);
      delta.ptrs_freed.push_back(pointer);
    }
    for (auto [pointer, block] : blocks_) {
      block.users.clear();
      pool_->allocate_at(pointer, block);
      delta.dataptrs_allocd.push_back(owning(pointer, block.device));
      backend->adopt(pointer, std::move(block));
    }
    return delta;
  }

 private:
  std::shared_ptr<Pool> pool_;
  BlockTable::Map blocks_;
};

}  // namespace warmalloc::pytorch
