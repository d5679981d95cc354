// What the allocator asks of a strategy.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "strategy/context.h"
#include "strategy/tag.h"
#include "strategy/work.h"
#include "warmalloc/stats.h"

namespace warmalloc::internal {

class ChunkArena;

// What has happened to a request in its earlier tries, which decides what its arena may do for it in this one.
struct Retry {
  bool may_wait = true;            // False once a wait has timed out.
  bool knows_free_memory = false;  // The driver has been asked how much memory is free, which is done only once.
  bool was_refused = false;        // Memory is short for certain, so everything is worth trying.
  bool was_refused_twice = false;  // A plan's slot is no longer insisted on.
};

// Why idle memory is released.
enum class Occasion {
  shortage,
  trim,      // The user has asked for it.
  optional,  // An auto-growth strategy does it of its own accord, at a free or after warmup.
};

// Which idle memory to take from an arena, to release it or to move it.
struct Eviction {
  std::size_t bytes = 0;               // About.
  bool unfinished_too = false;         // Also what the stream has not finished with. The work then has a ticket.
  std::optional<Extent::Kind> kind{};  // Only extents of this kind.
  bool spares_tails = true;            // The memory just past a block stays, and that just past `keep`. See kTail.
  const RangeSet* keep = nullptr;      // Extents that overlap these addresses stay.
};

// The memory of one stream, in one pool. Its methods run under the allocator's lock, and none of them waits.
class Arena {
 public:
  Arena(Context& context, std::shared_ptr<Timeline> timeline, PoolId pool = PoolId::none)
      : context_(context), timeline_(std::move(timeline)), pool_(pool) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  // Gives up all its memory. The stream has finished with it.
  virtual ~Arena() = default;

  // Serves from the cache, or returns null.
  virtual Block* take(std::size_t size) = 0;
  // The same for given addresses, in a pool.
  virtual Block* take_at(Range /*range*/) { return nullptr; }
  // Answers a request that `take` has just missed.
  virtual Answer grow(std::size_t size, Retry retry) = 0;
  // Whether `grow` has more to try once memory is short.
  virtual bool has_fallbacks() const { return false; }

  virtual void put(Block* block) noexcept = 0;
  // In place of `put`, a block that other streams have used gets these two: at its free, and when they have finished.
  virtual void note_pending(Block* /*block*/) {}
  virtual void put_finished(Block* block) noexcept { put(block); }
  // Whether `put` queues work on the stream. If so, a pending block waits for that stream too, which may be gone later.
  virtual bool frees_on_stream() const { return false; }

  // The tick by which the stream will have finished with all that `release_idle` could give up.
  virtual Tick idle_until() = 0;
  // Hands finished memory back to the arenas that it was taken from, so that whole extents show as idle there.
  virtual void return_borrowed() {}
  // Null if there is nothing to release.
  virtual std::unique_ptr<Work> release_idle(Eviction which) = 0;
  // Gives up the ranges of addresses that have nothing in them.
  virtual void release_addresses() {}

  virtual bool holds_memory() const = 0;
  virtual std::size_t largest_free() const = 0;
  virtual void list(std::vector<ChunkInfo>& chunks) const = 0;
  // Gives a new observer the event of each plain chunk that is held.
  virtual void announce_chunks(const Allocator::Observer& /*observer*/) const {}
  virtual void check() const {}
  // The block has been handed out, and not by a cache hit.
  virtual void note_allocated(Block* /*block*/) noexcept {}

  const std::shared_ptr<Timeline>& timeline() const { return timeline_; }
  PoolId pool() const { return pool_; }
  Tag tag() const { return tag_; }
  void set_tag(Tag tag) { tag_ = tag; }
  // The arena that serves BlockRequest::in_chunk on the same stream and in the same pool. Null if there is none, or if
  // this arena has a tag: a chunk cannot sleep, which a tag's blocks must.
  ChunkArena* plain_chunks() const { return plain_chunks_; }
  void set_plain_chunks(ChunkArena* chunks) { plain_chunks_ = chunks; }
  // Whether it is its stream's main arena, which the strategy has made, and not that of a pool or a tag.
  bool is_main() const { return pool_ == PoolId::none && tag_ == Tag{}; }

 protected:
  Context& context() const { return context_; }

 private:
  Context& context_;
  std::shared_ptr<Timeline> timeline_;
  PoolId pool_;
  Tag tag_;
  ChunkArena* plain_chunks_ = nullptr;
};

// A strategy: it makes each stream's arena, and holds what they share.
class Policy {
 public:
  virtual ~Policy() = default;

  virtual Strategy strategy() const = 0;
  // The default stream's is opened first, and outlives the others.
  virtual std::unique_ptr<Arena> open_arena(std::shared_ptr<Timeline> timeline) = 0;

  virtual bool trims_after_warmup() const { return false; }
  virtual bool trims_at_every_free() const { return false; }
  // Whether large blocks are fenced as they are freed, even on permanent streams.
  virtual bool fences_every_free() const { return false; }
  // The user has called set_warmup, and the context already shows it.
  virtual std::vector<std::unique_ptr<Work>> warmup_set(JobState /*before*/) { return {}; }
  virtual void step_marked() {}
  virtual void limit_raised() {}
  // Gives the arenas the freed blocks that the debug mode has held back from them. Null if there are none.
  virtual std::unique_ptr<Work> end_quarantine() { return nullptr; }

  virtual void report(Stats& stats) const { stats.no_plan_reason = "only the strategy `planned` makes plans"; }
  virtual std::vector<PlanInfo> plans() const { return {}; }
  // The one that has seen the most requests. Null if the strategy keeps no history.
  virtual const Track* busiest_track() const { return nullptr; }
};

// Follows the options as far as the device allows. Throws Error where it cannot.
std::unique_ptr<Policy> make_policy(Context& context);

}  // namespace warmalloc::internal
