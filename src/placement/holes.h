// A heap's unmapped blocks.
#pragma once

#include <cstddef>

#include "absl/container/btree_map.h"
#include "placement/free_blocks.h"
#include "placement/range_set.h"

namespace warmalloc::internal {

// By size, as free blocks are, and by address too.
class Holes {
 public:
  void insert(Block* hole) {
    by_size_.insert(hole);
    by_end_[hole->end()] = hole;
  }

  void erase(Block* hole) {
    by_size_.erase(hole);
    by_end_.erase(hole->end());
  }

  const FreeBlocks& by_size() const { return by_size_; }

  Block* lowest_in(Range range) const {
    const auto found = by_end_.upper_bound(range.begin);
    return found != by_end_.end() && found->second->address < range.end ? found->second : nullptr;
  }

 private:
  FreeBlocks by_size_;
  absl::btree_map<Address, Block*> by_end_;
};

}  // namespace warmalloc::internal
