// The free blocks of one arena.
#pragma once

#include "placement/free_index.h"
#include "strategy/block.h"

namespace warmalloc::internal {

using FreeBlocks = FreeIndex<Block>;

// Marks `block` free, merges it with its free neighbours and indexes the result.
inline void merge_into(FreeBlocks& index, BlockPool& pool, Block* block) noexcept {
  block->state = Block::State::free;
  if (is_free(block->above)) {
    index.erase(block->above);
    pool.absorb_above(block);
  }
  if (is_free(block->below)) {
    block = block->below;
    index.erase(block);
    pool.absorb_above(block);
  }
  index.insert(block);
}

}  // namespace warmalloc::internal
