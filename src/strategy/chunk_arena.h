// Best fit with splitting and merging, in chunks from the driver.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <utility>

#include "absl/container/btree_map.h"
#include "placement/free_blocks.h"
#include "strategy/arena.h"

namespace warmalloc::internal {

class ChunkArena : public Arena {
 public:
  // `source` stands in for the driver.
  ChunkArena(Context& context, std::shared_ptr<Timeline> timeline, PoolId pool = PoolId::none,
             std::shared_ptr<ChunkSource> source = nullptr)
      : Arena(context, std::move(timeline), pool), source_(std::move(source)) {}
  ~ChunkArena() override;

  Block* take(std::size_t size) override;
  Answer grow(std::size_t size, Retry retry) override;
  // It then takes no more than the request needs.
  bool has_fallbacks() const override { return context().options.chunk_size != 0; }
  void put(Block* block) noexcept override;

  Tick idle_until() override;
  std::unique_ptr<Work> release_idle(Eviction which) override;

  bool holds_memory() const override { return !chunks_.empty(); }
  std::size_t largest_free() const override;
  void list(std::vector<ChunkInfo>& chunks) const override;
  void announce_chunks(const Allocator::Observer& observer) const override;
  void check() const override;

  // `address` lies in one of its chunks.
  Range chunk_at(Address address) const;
  // The smallest free block that fits, among the chunks of the request's size class. Only for chunks that are cut as a
  // pool's are.
  Block* oldest_fit(std::size_t size) const { return free_.oldest_fit(size); }

 protected:
  Block* take_exact(std::size_t size);
  // Takes a chunk of `chunk_size`, and serves the request from it.
  Answer add_chunk(std::size_t size, std::size_t chunk_size);
  // Cuts a request out of a free block.
  virtual Block* cut(Block* block, std::size_t size) { return cut_high_end(block, size); }
  Block* cut_out(Block* block, Range range);
  Block* free_block_around(Range range) const { return find_around(free_.by_size(), range, SIZE_MAX); }
  bool has_source() const { return source_ != nullptr; }

 private:
  class TakeChunk;
  class FreeChunks;

  struct Chunk {
    Block* lowest = nullptr;
    std::size_t size = 0;
    std::uint64_t number = 0;  // In the order of creation.
    bool is_small = false;     // It was taken for a small request.
  };

  // The free blocks. Outside a pool the lowest of equal fits is taken, as in Paddle. In a pool it is the one in the
  // oldest chunk: ranks that register a pool's chunks pair them by their order, while addresses differ between ranks.
  class FreeSpace {
   public:
    explicit FreeSpace(const ChunkArena& arena) : arena_(arena) {}
    void insert(Block* block) noexcept;
    void erase(Block* block) noexcept;
    Block* oldest_fit(std::size_t size) const noexcept;
    const FreeBlocks& by_size() const { return by_size_; }

   private:
    // Whether the chunk is small, the size, the number of the chunk, and the address.
    using Key = std::tuple<bool, std::size_t, std::uint64_t, Address>;
    Key key_of(const Block* block) const;

    const ChunkArena& arena_;
    FreeBlocks by_size_;
    std::map<Key, Block*> by_age_;  // Empty unless the chunks are cut as a pool's are.
  };

  // The caller gets the high end, as in Paddle.
  Block* cut_high_end(Block* block, std::size_t size) { return cut_out(block, {block->end() - size, block->end()}); }
  MemoryEvent event_for(MemoryEvent::Kind kind, Address address, const Chunk& chunk) const;

  std::shared_ptr<ChunkSource> source_;
  FreeSpace free_{*this};
  // A chunk leaves this before it is freed, since the driver may give its addresses to another thread's new chunk at
  // once.
  absl::btree_map<Address, Chunk> chunks_;
  std::uint64_t chunks_taken_ = 0;
};

}  // namespace warmalloc::internal
