#include "strategy/chunk_arena.h"

#include <algorithm>
#include <iterator>
#include <new>

#include "memory/transaction.h"
#include "support/format.h"
#include "support/invariant.h"

namespace warmalloc::internal {
namespace {

bool is_whole_chunk(const Block* block) { return block->below == nullptr && block->above == nullptr; }

}  // namespace

ChunkArena::FreeSpace::Key ChunkArena::FreeSpace::key_of(const Block* block) const {
  const Chunk& chunk = std::prev(arena_.chunks_.upper_bound(block->address))->second;
  return {chunk.is_small, block->size, chunk.number, block->address};
}

void ChunkArena::FreeSpace::insert(Block* block) noexcept {
  by_size_.insert(block);
  try {
    if (arena_.pool() != PoolId::none || arena_.tag().in_chunks) by_age_.emplace(key_of(block), block);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a free cannot fail; the next merge finds it.
  }
}

void ChunkArena::FreeSpace::erase(Block* block) noexcept {
  by_size_.erase(block);
  if (!by_age_.empty()) by_age_.erase(key_of(block));
}

Block* ChunkArena::FreeSpace::oldest_fit(std::size_t size) const noexcept {
  const bool is_small = size <= kLargestSmall;
  const auto oldest = by_age_.lower_bound({is_small, size, 0, 0});
  return oldest != by_age_.end() && std::get<bool>(oldest->first) == is_small ? oldest->second : nullptr;
}

class ChunkArena::TakeChunk final : public Work {
 public:
  TakeChunk(ChunkArena& arena, std::size_t size, std::size_t chunk_size)
      : arena_(arena), size_(size), chunk_size_(chunk_size), number_(transaction_.take_chunk(chunk_size)) {
    reason = "no cached chunk had room for a request";
  }

  void run() noexcept override { transaction_.run(); }

  Answer settle() override {
    Context& context = arena_.context();
    const std::optional<Address> address = transaction_.chunk(number_);
    Chunk entry{.size = chunk_size_, .number = arena_.chunks_taken_, .is_small = size_ <= kLargestSmall};
    if (address) context.observers.notify(arena_.event_for(MemoryEvent::Kind::chunk_taken, *address, entry));
    transaction_.settle();
    if (!address) return {.refusal = transaction_.outcome()};
    context.log.write(LogLevel::debug, "device %d: took a chunk of %s", context.memory.driver.info().ordinal,
                      format_bytes(chunk_size_));
    entry.lowest = context.blocks.make(&arena_, nullptr, *address, chunk_size_, Block::State::free);
    ++arena_.chunks_taken_;
    arena_.chunks_.emplace(*address, entry);
    arena_.free_.insert(entry.lowest);
    return {.block = arena_.cut(entry.lowest, size_)};
  }

 private:
  ChunkArena& arena_;
  Transaction transaction_{arena_.context().memory, arena_.source_.get(), arena_.timeline()->handle};
  std::size_t size_;
  std::size_t chunk_size_;
  std::size_t number_;
};

class ChunkArena::FreeChunks final : public Work {
 public:
  FreeChunks(ChunkArena& arena, const std::vector<Block*>& idle) : arena_(arena) {
    chunks_.reserve(idle.size());
    Tick tick{};
    for (Block* chunk : idle) {
      arena.free_.erase(chunk);
      chunks_.push_back(arena.chunks_.extract(chunk->address).mapped());
      chunk->state = Block::State::claimed;
      tick = std::max(tick, chunk->freed_at);
    }
    // Ranks that have registered a pool's chunks must give them back in one order, whatever their addresses.
    std::ranges::sort(chunks_, {}, &Chunk::number);
    for (const Chunk& chunk : chunks_) transaction_.free_chunk(chunk.lowest->range());
    tickets.push_back({arena.timeline(), tick});
  }

  // An observer may have to deregister the chunks, so it is told before they go.
  void begin() noexcept override {
    for (const Chunk& chunk : chunks_) announce(MemoryEvent::Kind::chunk_returned, chunk);
    has_begun_ = true;
  }

  void run() noexcept override { transaction_.run(); }

  Answer settle() override {
    BlockPool& blocks = arena_.context().blocks;
    for (std::size_t number = 0; number < chunks_.size(); ++number) {
      if (has_begun_ && transaction_.chunk(number)) announce(MemoryEvent::Kind::chunk_taken, chunks_[number]);
    }
    transaction_.settle();
    for (std::size_t number = 0; number < chunks_.size(); ++number) {
      const Chunk& chunk = chunks_[number];
      if (transaction_.chunk(number)) {
        arena_.chunks_.emplace(chunk.lowest->address, chunk);
        merge_into(arena_.free_, blocks, chunk.lowest);
      } else {
        blocks.recycle(chunk.lowest);
      }
    }
    return {.refusal = transaction_.outcome()};
  }

 private:
  void announce(MemoryEvent::Kind kind, const Chunk& chunk) const {
    arena_.context().observers.notify(arena_.event_for(kind, chunk.lowest->address, chunk));
  }

  ChunkArena& arena_;
  Transaction transaction_{arena_.context().memory, arena_.source_.get()};
  std::vector<Chunk> chunks_;
  bool has_begun_ = false;
};

ChunkArena::~ChunkArena() {
  for (const auto& [address, chunk] : chunks_) context().memory.tear_down_chunk(address, source_.get());
}

Block* ChunkArena::take(std::size_t size) {
  Block* block = free_.by_size().best_fit(size);
  return block != nullptr ? cut_high_end(block, size) : nullptr;
}

Block* ChunkArena::take_exact(std::size_t size) {
  Block* block = free_.by_size().best_fit(size);
  return block != nullptr && block->size == size ? cut_high_end(block, size) : nullptr;
}

Block* ChunkArena::cut_out(Block* block, Range range) { return cut_from(free_, context().blocks, block, range); }

void ChunkArena::put(Block* block) noexcept {
  block->freed_at = timeline()->now;
  merge_into(free_, context().blocks, block);
}

Answer ChunkArena::grow(std::size_t size, Retry retry) {
  const Options& options = context().options;
  if (options.free_when_no_cache_hit && !context().frozen() && !context().keeps_idle_memory(*timeline())) {
    const bool may_wait = retry.may_wait && !timeline()->is_stalled();
    auto work = ChunkArena::release_idle({.bytes = SIZE_MAX, .unfinished_too = may_wait});
    if (work != nullptr) return {.work = std::move(work)};
  }
  return add_chunk(size, retry.was_refused ? size : std::max(size, round_up(options.chunk_size, options.alignment)));
}

Answer ChunkArena::add_chunk(std::size_t size, std::size_t chunk_size) {
  return {.work = std::make_unique<TakeChunk>(*this, size, chunk_size)};
}

std::unique_ptr<Work> ChunkArena::release_idle(Eviction which) {
  std::vector<Block*> idle;
  free_.by_size().for_each_fit(0, [&](Block* block) {
    if (is_whole_chunk(block) && (which.unfinished_too || block->freed_at <= timeline()->done)) {
      idle.push_back(block);
      which.bytes = excess(which.bytes, block->size);
    }
    return which.bytes > 0;
  });
  return idle.empty() ? nullptr : std::make_unique<FreeChunks>(*this, idle);
}

Tick ChunkArena::idle_until() {
  Tick tick{};
  free_.by_size().for_each_fit(0, [&](const Block* block) {
    if (is_whole_chunk(block)) tick = std::max(tick, block->freed_at);
    return true;
  });
  return tick;
}

std::size_t ChunkArena::largest_free() const {
  const Block* block = free_.by_size().largest();
  return block != nullptr ? block->size : 0;
}

Range ChunkArena::chunk_at(Address address) const {
  const auto& [begin, chunk] = *std::prev(chunks_.upper_bound(address));
  return {begin, begin + chunk.size};
}

void ChunkArena::list(std::vector<ChunkInfo>& chunks) const {
  for (const auto& [address, entry] : chunks_) {
    ChunkInfo chunk{
        .address = address, .stream = timeline()->handle, .pool = pool(), .blocks = {}, .is_small = entry.is_small};
    for (const Block* block = entry.lowest; block != nullptr; block = block->above) {
      chunk.size += block->size;
      chunk.blocks.push_back(describe(*block));
    }
    chunks.push_back(std::move(chunk));
  }
}

MemoryEvent ChunkArena::event_for(MemoryEvent::Kind kind, Address address, const Chunk& chunk) const {
  return {kind, address, chunk.size, 0, timeline()->handle, timeline()->number, pool(), chunk.is_small};
}

void ChunkArena::announce_chunks(const Allocator::Observer& observer) const {
  for (const auto& [address, chunk] : chunks_) observer(event_for(MemoryEvent::Kind::chunk_taken, address, chunk));
}

void ChunkArena::check() const {
  std::size_t free_blocks = 0;
  for (const auto& [address, chunk] : chunks_) {
    for (const Block* block = chunk.lowest; block != nullptr; block = block->above) {
      expect(block->above == nullptr || block->above->address == block->end(), "blocks tile their chunk");
      expect(!is_free(block) || !is_free(block->above), "free neighbours are merged");
      free_blocks += is_free(block) ? 1 : 0;
    }
  }
  expect(free_blocks == count_of(free_.by_size()), "exactly the free blocks are indexed");
}

}  // namespace warmalloc::internal
