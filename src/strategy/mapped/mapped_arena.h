// What all arenas of mapped memory have in common: those of `planned`, of tags and of graph pools.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "strategy/arena.h"
#include "strategy/mapped/heap.h"

namespace warmalloc::internal {

// Small blocks have a heap of their own, as in PyTorch, since the few that stay would cut the rest up.
class MappedArena : public Arena {
 public:
  enum class Role : std::uint8_t {
    stream,  // Both addresses and extents may pass between the arena and those of other streams.
    tag,     // Only extents may, since blocks of different tags or tiers must not lie in one extent.
    pool,    // Neither may: graphs and other libraries hold on to a pool's addresses.
  };

  MappedArena(Context& context, std::shared_ptr<Timeline> timeline, Role role, PoolId pool = PoolId::none);
  ~MappedArena() override;

  // `block` must lie in the heap of a mapped arena.
  static MappedArena& of(const Block& block) { return static_cast<MappedArena&>(*block.arena); }

  Block* take(std::size_t size) override {
    note_request();
    return prefers_chunks(size) ? nullptr : heap_for(size).take(size);
  }
  Answer grow(std::size_t size, Retry retry) override;
  bool has_fallbacks() const override { return true; }
  void put(Block* block) noexcept override { block->heap->put(block); }

  Tick idle_until() override;
  void return_borrowed() override;
  std::unique_ptr<Work> release_idle(Eviction which) override;
  void release_addresses() override;

  bool holds_memory() const override { return small_.holds_memory() || large_.holds_memory(); }
  std::size_t largest_free() const override;
  void list(std::vector<ChunkInfo>& chunks) const override;
  void check() const override;

  Role role() const { return role_; }
  Heap& small() { return small_; }
  Heap& large() { return large_; }
  const Heap& small() const { return small_; }
  Heap& heap_for(std::size_t size) { return size <= kLargestSmall ? small_ : large_; }

  // Whether the request's best fit lies in the plain chunks, or else lacks memory while they have room. Expandable
  // segments choose among both kinds of memory in that way.
  bool prefers_chunks(std::size_t size) { return plain_chunks() != nullptr && fits_chunks_better(size); }

  // Brings the heaps' own records up to date, for whoever needs to see all idle memory.
  virtual void expose_idle_memory() {}
  // The addresses that a plan expects to use again. Null if none is being followed.
  virtual const RangeSet* planned_addresses() const { return nullptr; }
  // Whether the arena's idle memory may be unmapped or taken over while there is no shortage.
  bool may_move() const;
  // Whether the arena is *resting*: the job seems to have left it, so that others may have its finished extents.
  bool is_resting() const { return context().allocations - last_request_ > rests_after_; }
  // Another arena has taken memory from this one.
  void note_loss() {
    if (!std::exchange(paused_since_, last_request_)) mapped_before_loss_ = large_.mapped_bytes();
  }
  // A miss after such a loss shows that the arena had only paused, and for how long.
  void note_miss();
  // Whether this is one of several side streams that work one after the other, and so are as good as one stream. Such
  // streams use each other's addresses, and get no plan. `evidence` is what the streams must have shown so far:
  // Turns::taken asks for proof, and Turns::unknown only that nothing has spoken against it.
  bool takes_turns(Turns evidence) const;

 protected:
  void note_request() { last_request_ = context().allocations; }

 private:
  bool fits_chunks_better(std::size_t size);

  std::uint64_t last_request_ = 0;  // In Context::allocations, as are the other times here.
  Heap small_;
  Heap large_;
  Role role_;
  std::uint64_t rests_after_ = 0;              // Twice the longest pause that an arena is known to have come back from.
  std::optional<std::uint64_t> paused_since_;  // Set from a loss until the next miss.
  std::size_t mapped_before_loss_ = 0;
  std::size_t index_among_donors_ = 0;
};

}  // namespace warmalloc::internal
