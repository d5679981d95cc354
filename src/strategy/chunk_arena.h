// Best fit with splitting and merging, in chunks from the driver.
#pragma once

#include <memory>

#include "absl/container/flat_hash_set.h"
#include "placement/free_blocks.h"
#include "strategy/arena.h"

namespace warmalloc::internal {

class ChunkArena : public Arena {
 public:
  using Arena::Arena;
  ~ChunkArena() override;

  Block* take(std::size_t size) override;
  Block* take_at(Range range) override;
  Answer grow(std::size_t size, Leeway leeway) override;
  // It then takes no more than the request needs.
  bool can_improvise() const override { return context().options.chunk_size != 0; }
  void put(Block* block) noexcept override;

  Tick idle_until(Occasion occasion) override;
  std::unique_ptr<Work> release_idle(Release release) override;

  bool holds_memory() const override { return !chunks_.empty(); }
  std::size_t largest_free() const override;
  void list(std::vector<ChunkInfo>& chunks) const override;
  void check() const override;

 protected:
  Block* take_exact(std::size_t size);
  // Takes a chunk of `chunk_size`, and serves the request from it.
  Answer add_chunk(std::size_t size, std::size_t chunk_size);

 private:
  class TakeChunk;
  class FreeChunks;

  Block* carve(Block* block, std::size_t size);

  FreeBlocks free_;
  absl::flat_hash_set<Block*> chunks_;  // The lowest block of each.
};

}  // namespace warmalloc::internal
