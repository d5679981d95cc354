// The free blocks of one arena.
#pragma once

#include "placement/free_index.h"
#include "strategy/block.h"

namespace warmalloc::internal {

using FreeBlocks = FreeIndex<Block>;

// Gives `block` the state of the index's blocks, merges it with its neighbours there and indexes and returns
// the result.
template <class Index>
Block* merge_into(Index& index, BlockPool& pool, Block* block, Block::State state = Block::State::free) noexcept {
  block->state = state;
  if (block->above != nullptr && block->above->state == state) {
    index.erase(block->above);
    pool.absorb_above(block);
  }
  if (block->below != nullptr && block->below->state == state) {
    block = block->below;
    index.erase(block);
    pool.absorb_above(block);
  }
  index.insert(block);
  return block;
}

}  // namespace warmalloc::internal
