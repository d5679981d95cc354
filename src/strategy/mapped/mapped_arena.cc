#include "strategy/mapped/mapped_arena.h"

#include <algorithm>
#include <span>
#include <utility>

#include "strategy/chunk_arena.h"
#include "strategy/mapped/miss.h"

namespace warmalloc::internal {

using Family = Heap::Family;

MappedArena::MappedArena(Context& context, std::shared_ptr<Timeline> timeline, Role role, PoolId pool)
    : Arena(context, std::move(timeline), pool),
      small_(context, *this, role == Role::stream ? Family::small : Family::isolated, role == Role::stream ? kTail : 0),
      large_(context, *this, role == Role::stream ? Family::large : Family::isolated, role == Role::tag ? 0 : kTail),
      role_(role),
      index_among_donors_(context.donors.size()) {
  if (role != Role::pool) context.donors.push_back(this);
}

MappedArena::~MappedArena() {
  if (role_ == Role::pool) return;
  std::vector<MappedArena*>& donors = context().donors;
  donors.back()->index_among_donors_ = index_among_donors_;
  donors[index_among_donors_] = donors.back();
  donors.pop_back();
}

Answer MappedArena::grow(std::size_t size, Retry retry) {
  Miss miss{.context = context(), .arena = *this, .size = size, .retry = retry};
  return *serve(miss);
}

bool MappedArena::fits_chunks_better(std::size_t size) {
  const Block* room = plain_chunks()->oldest_fit(size);
  if (room == nullptr) return false;
  const Block* gap = heap_for(size).best_fit(size);
  if (gap == nullptr || gap->above == nullptr || room->size < gap->size) return true;
  return context().memory.pages.missing({gap->address, gap->address + size}) > 0;
}

bool MappedArena::may_move() const {
  return role_ != Role::pool && context().page_moves && !context().keeps_idle_memory(*timeline());
}

void MappedArena::note_miss() {
  if (!paused_since_) return;
  const std::uint64_t pause = context().allocations - *std::exchange(paused_since_, std::nullopt);
  if (timeline()->handle != nullptr && context().turns != Turns::overlapping) {
    // A stream that has kept most of its memory, as those of FSDP do, has not made way for the others.
    if (2 * large_.mapped_bytes() <= mapped_before_loss_) context().turns = Turns::taken;
    if (pause < kLeastPause) context().turns = Turns::overlapping;
  }
  if (pause <= rests_after_) return;
  // Streams that take turns all pause alike, so what one arena has shown holds for all that there are now.
  for (MappedArena* arena : context().donors) arena->rests_after_ = std::max(arena->rests_after_, 2 * pause);
}

bool MappedArena::takes_turns(Turns evidence) const {
  Context& job = context();
  const bool has_evidence = job.turns == Turns::taken || job.turns == evidence;
  if (!has_evidence || timeline()->handle == nullptr || job.streams_share) return false;
  // There must be other side streams, and each must have finished with the large blocks that it has freed.
  bool has_others = false;
  for (const MappedArena* other : std::span(job.donors).first(std::min(job.donors.size(), kMostDonors))) {
    Timeline& stream = *other->timeline();
    if (stream.handle == nullptr || other == this) continue;
    // The heap does not see the frees that a plan serves, so the fence that the poll records stands for them.
    const bool has_plan = other->planned_addresses() != nullptr;
    if (has_plan || other->large_.newest_free() > stream.done) job.streams.poll_once(stream, job.allocations);
    if ((has_plan ? stream.fenced : other->large_.newest_free()) > stream.done) return false;
    has_others = true;
  }
  return has_others;
}

// Giving up memory

Tick MappedArena::idle_until() {
  expose_idle_memory();
  return std::max(small_.idle_until(), large_.idle_until());
}

// A pool's addresses go back only with their extents, which takes a wait for the whole device.
void MappedArena::return_borrowed() {
  if (role_ == Role::pool) return;
  for (Heap* heap : {&large_, &small_}) heap->return_borrowed();
}

std::unique_ptr<Work> MappedArena::release_idle(Eviction which) {
  expose_idle_memory();
  auto remap = std::make_unique<Remap>(context());
  for (Heap* heap : {&large_, &small_}) {
    if (which.unfinished_too && role_ != Role::pool) heap->gather_split_extents();
    which.bytes = excess(which.bytes, remap->evict(*heap, heap->idle_gaps(), which));
    remap->evict_lost(*heap);
  }
  // Any stream may have used a pool's memory, by launching its graphs.
  remap->release(/*synchronizes=*/role_ == Role::pool);
  return remap->extents_evicted() > 0 ? std::move(remap) : nullptr;
}

void MappedArena::release_addresses() {
  for (Heap* heap : {&large_, &small_}) heap->release_empty_ranges();
}

// Reporting

std::size_t MappedArena::largest_free() const {
  const std::size_t large = large_.largest_free();
  return large > kLargestSmall ? large : std::min(small_.largest_free(), kLargestSmall);
}

void MappedArena::list(std::vector<ChunkInfo>& chunks) const {
  for (const Heap* heap : {&large_, &small_}) heap->list(chunks);
}

void MappedArena::check() const {
  for (const Heap* heap : {&large_, &small_}) heap->check();
}

}  // namespace warmalloc::internal
