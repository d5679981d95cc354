// What happens to a request that is no cache hit. From the cheapest remedy to the last:
//
//  1. Its arena has a free block after all, since the request only needed routing to a pool, a tag or a stream.
//  2. The arena grows, by the order of its strategy. For mapped memory that order is in strategy/mapped/miss.cc.
//  3. If that is refused, the arena tries its fallbacks, such as a smaller chunk or another stream's memory.
//  4. A pool that lends gives one of its free blocks.
//  5. Under FLAGS_warmalloc_memory_scaling, an arena of Tier::either takes what the device has left, and host pages.
//  6. Recovery releases idle memory, waiting for streams and other threads if it must, and the arena is asked again.
//  7. The plain chunks of BlockRequest::in_chunk give their free room, even to a tagged block, which then cannot sleep.
//  8. The user's callback may free something, and then the caller's own rescue.
#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "core/core.h"
#include "explain/text.h"

namespace warmalloc::internal {
namespace {

OutOfMemory describe_refusal(Core& core, const BlockRequest& request, Shortage shortage)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(core.lock()) {
  OutOfMemory::Details details{.request = request.bytes,
                               .stream = request.stream,
                               .lacks_addresses = shortage == Shortage::addresses,
                               .pool = request.pool};
  if (shortage == Shortage::limit) details.cause = OutOfMemory::Cause::limit;
  if (shortage == Shortage::headroom) details.cause = OutOfMemory::Cause::headroom;
  if (shortage == Shortage::host) details.cause = OutOfMemory::Cause::host;
  const Survey survey = core.survey(details);
  return {survey.figures, headline(survey)};
}

}  // namespace

void* Core::allocate_slow(const BlockRequest& request, const std::function<bool()>* rescue) {
  if (request.bytes == 0) return nullptr;
  require_device();
  if (request.bytes > kMaxRequest) throw refuse(request, Shortage::device);
  Attempt attempt{.bytes = request.bytes};
  do {
    const Update update(*this);
    if (void* pointer = serve(request, attempt)) return pointer;
  } while (ask_callback(request, attempt) || (rescue != nullptr && (*rescue)()));

  if (const Locked locked(lock_); state_.context.observers.sees_hits()) {
    state_.context.observers.notify({.kind = MemoryEvent::Kind::refused,
                                     .requested = request.bytes,
                                     .stream = request.stream,
                                     .stream_number = attempt.stream_number,
                                     .pool = attempt.pool});
  }
  throw refuse({request.bytes, request.stream, attempt.pool}, attempt.shortage);
}

// Returns null if the allocator has no remedy left.
void* Core::serve(const BlockRequest& request, Attempt& attempt) {
  Context& context = state_.context;
  Arenas& arenas = state_.arenas;
  if (arenas.sweep_is_due()) state_.reclaimer.sweep(lock_);
  Tier tier = state_.overflow.is_on() ? choose_tier(request) : Tier::device;
  const auto [timeline, is_capturing] = context.streams.identify(request.stream);
  const std::size_t size = rounded(request.bytes);
  attempt.stream_number = timeline->number;
  state_.recovery.begin(attempt);

  // The lock is let go on the way, so each round finds the arena anew.
  for (context.collect_pending();;) {
    require_device();
    attempt.pool = arenas.pools().choose(request, is_capturing, context.frozen());
    const Tag tag = tag_for(request, attempt.pool, tier);
    Arena& arena = arenas.find_or_open(timeline, attempt.pool, tag);
    if (Block* block = arena.take(size)) return hand_out_slow(block, request);

    // Cold blocks take the place of hot ones on the host, which should not hold the pages of both.
    if (tag.tier == Tier::host && !std::exchange(attempt.has_made_way, true)) {
      state_.reclaimer.release_host(lock_, Tier::either, excess(context.memory.quota.on_host().current(), size));
      continue;
    }

    const bool has_fallbacks = arena.has_fallbacks();
    const Answer answer = ask_arena(arena, size, attempt);
    if (answer.block != nullptr) {
      void* pointer = hand_out_slow(answer.block, request);
      state_.leak_watch.look(lock_, LeakWatch::Moment::miss);
      return pointer;
    }
    if (!answer.refusal) continue;

    state_.recovery.note_refusal(attempt, *answer.refusal);
    if (tag.tier == Tier::host) {
      tier = Tier::device;  // A cold block is better there than nowhere.
    } else if (!(has_fallbacks && attempt.allow_next_fallback())) {
      if (Block* block = arenas.take_from_lenders(*timeline, attempt.pool, tag, size))
        return hand_out_slow(block, request);
      const bool overflows = attempt.pool == PoolId::none && !tag.in_chunks && begin_overflow(tier);
      if (!overflows && !state_.recovery.recover(lock_, attempt)) break;
    }
    context.collect_pending();
  }
  Block* block = arenas.take_from_chunks(*timeline, attempt.pool, size);
  return block != nullptr ? hand_out_slow(block, request) : nullptr;
}

// Tells apart the arenas of one stream in one pool. Throws Error(asleep) if the thread's tag is.
Tag Core::tag_for(const BlockRequest& request, PoolId pool, Tier tier) {
  Tag tag = state_.tags.current();
  state_.tags.require_awake(tag.name, "allocate");
  const bool is_in_pool = pool != PoolId::none;
  tag.in_chunks = request.in_chunk && (!is_in_pool || state_.arenas.pools().options_of(pool).kind == PoolKind::graph);
  if (!is_in_pool && !tag.in_chunks) tag.tier = tier;
  return tag;
}

// The tier that a request tries first. Host pages that the job has stopped using go back on the way.
Tier Core::choose_tier(const BlockRequest& request) {
  Reclaimer& reclaimer = state_.reclaimer;
  if (const std::optional<std::size_t> keep = state_.overflow.review()) {
    for (const Tier tier : {Tier::either, Tier::host}) reclaimer.release_host(lock_, tier, *keep);
  }
  return request.is_cold && !state_.overflow.has_room_for_cold(request.bytes) ? Tier::host : Tier::device;
}

// Lets a request that the device has refused use the host too. False if it may not, or could already.
bool Core::begin_overflow(Tier& tier) {
  if (!state_.overflow.is_on() || tier == Tier::either) return false;
  tier = Tier::either;
  state_.reclaimer.trim_released_pools(lock_, true);
  return true;
}

// Asks the arena to grow, and runs the driver calls and waits that it answers with.
Answer Core::ask_arena(Arena& arena, std::size_t size, Attempt& attempt) {
  constexpr int kMostOptionalWaits = 4;
  constexpr int kShortageWaitMs = 100;
  const Quota& quota = state_.context.memory.quota;
  attempt.can_ever_fit = size <= quota.ceiling() || state_.arenas.pools().has_source(arena.pool());
  if (!attempt.can_ever_fit) {
    return {.refusal = quota.limit() != 0 && size > quota.limit() ? Shortage::limit : Shortage::device};
  }
  Answer answer = arena.grow(size, attempt.retry);
  if (answer.work == nullptr) return answer;

  const std::chrono::milliseconds timeout(attempt.retry.was_refused ? kShortageWaitMs : options_.move_wait_ms);
  const bool waits = !answer.work->tickets.empty();
  attempt.retry.knows_free_memory = attempt.retry.knows_free_memory || answer.work->asks_for_free_memory;
  WorkRunner::Result result = state_.runner.perform(lock_, std::move(answer.work), timeout);
  // Other threads can keep making more to wait for, so the waits are counted.
  if (result.timed_out || (waits && ++attempt.waits >= kMostOptionalWaits)) attempt.retry.may_wait = false;
  // The new block looks free until it is handed out, so a pending neighbour that came back now would merge with it.
  if (waits && result.answer.block == nullptr) state_.context.collect_pending();
  return std::move(result.answer);
}

void* Core::hand_out_slow(Block* block, const BlockRequest& request) {
  Arena& arena = *block->arena;
  const Timeline& timeline = *arena.timeline();
  const bool is_plain =
      timeline.life == Timeline::Life::permanent && !arena.frees_on_stream() && arena.pool() == PoolId::none;
  // The default stream keeps its lane. Two other streams that hash alike take turns in theirs.
  Lane& lane = lane_of(timeline.handle);
  if (is_plain && timeline.arena == &arena && &lane != &lane_of(nullptr)) lane = {timeline.handle, &arena};
  block->plain = has_plain_frees_ && is_plain;
  void* pointer = hand_out(block, request.bytes);
  arena.note_allocated(block);
  if (state_.overflow.is_on()) state_.overflow.note_allocated(*block, request.is_cold && arena.pool() == PoolId::none);
  state_.context.announce(MemoryEvent::Kind::allocated, *block);
  return pointer;
}

bool Core::ask_callback(const BlockRequest& request, Attempt& attempt) {
  const Locked locked(lock_);
  const std::thread::id self = std::this_thread::get_id();
  // A callback that itself runs out of memory gets the error, not another call.
  const bool is_nested = std::ranges::count(state_.threads_in_callback, self) > 0;
  if (state_.callback == nullptr || attempt.callback_is_spent || is_nested) return false;

  const std::size_t allocated = state_.context.allocated.current();
  state_.threads_in_callback.push_back(self);
  const absl::Cleanup leave = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { std::erase(state_.threads_in_callback, self); };
  // The callback may be replaced meanwhile, and may own blocks, so this reference to it is dropped unlocked too.
  auto callback = state_.callback;
  const OutOfMemory refusal = describe_refusal(*this, request, attempt.shortage);
  const bool retries = unlocked(lock_, [&] { return (*std::exchange(callback, nullptr))(refusal); });
  attempt.callback_is_spent = state_.context.allocated.current() >= allocated;
  return retries;
}

OutOfMemory Core::refuse(const BlockRequest& request, Shortage shortage) {
  const Locked locked(lock_);
  ++state_.out_of_memory_errors;
  if (state_.context.frozen()) state_.was_refused_in_capture = true;
  return describe_refusal(*this, request, shortage);
}

void* Core::allocate_at(const BlockRequest& request, Address address) {
  const Update update(*this);
  Context& context = state_.context;
  state_.arenas.pools().require(request.pool);
  require_device();
  const std::shared_ptr<Timeline> timeline = context.streams.identify(request.stream).timeline;
  const bool is_valid = request.bytes - 1 < kMaxRequest && address < 4 * kMaxRequest && rounded(address) == address;
  for (const bool waits : {false, true}) {
    waits ? state_.reclaimer.wait_for_pending(lock_, request.pool) : context.collect_pending();
    // The addresses keep the tag that they were first handed out under, so the arena of each tag is tried.
    for (Arena* arena : state_.arenas.of_pool(*timeline, request.pool)) {
      if (!is_valid || state_.tags.is_asleep(arena->tag().name)) continue;
      Block* block = arena->take_at({address, address + rounded(request.bytes)});
      if (block == nullptr) continue;
      if (context.frozen()) state_.arenas.pools().note_use_in_capture(request.pool);
      return hand_out_slow(block, request);
    }
  }
  for (const Arena* arena : state_.arenas.of_pool(*timeline, request.pool)) {
    state_.tags.require_awake(arena->tag().name, "allocate");
  }
  throw Error(ErrorCode::invalid_argument,
              absl::StrFormat("the %d bytes at %#x are not free in pool %d on that stream", request.bytes, address,
                              static_cast<std::uint64_t>(request.pool)));
}

}  // namespace warmalloc::internal
