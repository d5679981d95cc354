// Best fit with splitting and merging, in chunks from the driver.
#pragma once

#include <memory>

#include "absl/container/flat_hash_set.h"
#include "strategy/arena.h"
#include "strategy/free_blocks.h"

namespace warmalloc::internal {

class ChunkArena : public Arena {
 public:
  using Arena::Arena;
  ~ChunkArena() override;

  Block* take(std::size_t size) override;
  Growth grow(std::size_t size, Leeway leeway, Chores& chores) override;
  void put(Block* block) noexcept override;

  std::size_t release_idle(std::size_t wanted, Occasion occasion, Chores& chores) override;
  Tick idle_until(Occasion occasion) override;

  bool holds_memory() const override { return !chunks_.empty(); }
  std::size_t largest_free() override;
  void list(std::vector<ChunkInfo>& chunks) override;

 protected:
  Block* take_exact(std::size_t size);
  // Takes a chunk of `chunk_size`, or failing that of just `size`, and serves the request from it.
  Growth add_chunk(std::size_t size, std::size_t chunk_size, Leeway leeway, Chores& chores);

 private:
  class FreeChunk;

  Block* carve(Block* block, std::size_t size);

  FreeBlocks free_;
  absl::flat_hash_set<Block*> chunks_;  // The lowest block of each.
};

}  // namespace warmalloc::internal
