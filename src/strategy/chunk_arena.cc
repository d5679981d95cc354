#include "strategy/chunk_arena.h"

#include <algorithm>

namespace warmalloc::internal {
namespace {

bool is_whole_chunk(const Block* block) { return block->below == nullptr && block->above == nullptr; }

}  // namespace

class ChunkArena::FreeChunk final : public Chore {
 public:
  FreeChunk(ChunkArena& arena, Block* chunk) : arena_(arena), chunk_(chunk) {}

  DeviceStatus run(Device& device) noexcept override { return device.free(chunk_->address); }

  void settle(bool succeeded) noexcept override {
    Context& context = arena_.context();
    context.ledger.count_calls(1);
    if (!succeeded) {
      merge_into(arena_.free_, context.blocks, chunk_);
      return;
    }
    context.ledger.refund(chunk_->size);
    arena_.chunks_.erase(chunk_);
    context.blocks.recycle(chunk_);
  }

 private:
  ChunkArena& arena_;
  Block* chunk_;
};

ChunkArena::~ChunkArena() {
  Ledger& ledger = context().ledger;
  for (const Block* chunk : chunks_) ledger.tear_down([&] { return ledger.device().free(chunk->address); });
}

Block* ChunkArena::take(std::size_t size) {
  Block* block = free_.best_fit(size);
  return block != nullptr ? carve(block, size) : nullptr;
}

Block* ChunkArena::take_exact(std::size_t size) {
  Block* block = free_.best_fit(size);
  return block != nullptr && block->size == size ? carve(block, size) : nullptr;
}

// The caller gets the high end, as in Paddle.
Block* ChunkArena::carve(Block* block, std::size_t size) {
  BlockPool& blocks = context().blocks;
  blocks.reserve(1);
  free_.erase(block);
  if (block->size == size) return block;
  Block* upper = blocks.split(block, block->end() - size);
  free_.insert(block);
  return upper;
}

void ChunkArena::put(Block* block) noexcept {
  block->freed_at = clock()->now;
  merge_into(free_, context().blocks, block);
}

Growth ChunkArena::grow(std::size_t size, Leeway leeway, Chores& chores) {
  const Options& options = context().options;
  if (options.free_when_no_cache_hit && leeway.may_release) {
    if (release_idle(SIZE_MAX, Occasion::trim, chores) > 0) return {};
    const Ticket ticket{clock(), idle_until(Occasion::trim)};
    if (leeway.may_wait && ticket.outstanding()) return {.wait = ticket};
  }
  return add_chunk(size, std::max(size, round_up(options.chunk_size, options.alignment)), leeway, chores);
}

Growth ChunkArena::add_chunk(std::size_t size, std::size_t chunk_size, Leeway leeway, Chores& chores) {
  Ledger& ledger = context().ledger;
  if (leeway.may_release) ledger.make_way(chunk_size, chores);
  if (!chores.empty()) return {};

  context().blocks.reserve(2);
  chunks_.reserve(chunks_.size() + 1);
  Address address = 0;
  Refusal refusal = ledger.allocate_chunk(chunk_size, address);
  if (refusal && chunk_size > size) {
    chunk_size = size;
    refusal = ledger.allocate_chunk(chunk_size, address);
  }
  if (refusal) return {.refusal = refusal};

  Block* chunk = context().blocks.make(this, address, chunk_size, Block::State::free);
  chunks_.insert(chunk);
  free_.insert(chunk);
  return {.block = carve(chunk, size)};
}

std::size_t ChunkArena::release_idle(std::size_t wanted, Occasion /*occasion*/, Chores& chores) {
  std::size_t released = 0;
  for (Block* next = free_.best_fit(0); next != nullptr && released < wanted;) {
    Block* block = std::exchange(next, free_.after(next));
    if (!is_whole_chunk(block) || block->freed_at > clock()->done) continue;
    chores.push_back(std::make_unique<FreeChunk>(*this, block));
    free_.erase(block);
    block->state = Block::State::leaving;
    released += block->size;
  }
  return released;
}

Tick ChunkArena::idle_until(Occasion /*occasion*/) {
  Tick tick = 0;
  for (const Block* block = free_.best_fit(0); block != nullptr; block = free_.after(block)) {
    if (is_whole_chunk(block)) tick = std::max(tick, block->freed_at);
  }
  return tick;
}

std::size_t ChunkArena::largest_free() {
  const Block* block = free_.largest();
  return block != nullptr ? block->size : 0;
}

void ChunkArena::list(std::vector<ChunkInfo>& chunks) {
  for (const Block* lowest : chunks_) {
    ChunkInfo& chunk = chunks.emplace_back();
    chunk.address = lowest->address;
    for (const Block* block = lowest; block != nullptr; block = block->above) {
      chunk.size += block->size;
      chunk.blocks.push_back(describe(*block));
    }
  }
}

}  // namespace warmalloc::internal
