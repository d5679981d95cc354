#include "core/reclaimer.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace warmalloc::internal {
namespace {

class FreeAddresses final : public Work {
 public:
  explicit FreeAddresses(Memory& memory) : memory_(memory), ranges_(std::exchange(memory.addresses_to_free, {})) {}

  void run() noexcept override {
    std::erase_if(ranges_, [&](Range range) { return memory_.driver.free_addresses(range).ok(); });
  }

  // What the driver has refused is offered again later.
  Answer settle() override {
    memory_.addresses_to_free.insert(memory_.addresses_to_free.end(), ranges_.begin(), ranges_.end());
    return {};
  }

 private:
  Memory& memory_;
  std::vector<Range> ranges_;
};

std::size_t idle_bytes(const Arena& arena) {
  std::vector<ChunkInfo> chunks;
  arena.list(chunks);
  std::size_t bytes = 0;
  for (const ChunkInfo& chunk : chunks) {
    for (const BlockInfo& block : chunk.blocks) bytes += block.state == BlockState::free ? block.size : 0;
  }
  return bytes;
}

}  // namespace

std::vector<Ticket> Reclaimer::idle_tickets(Occasion occasion) {
  std::vector<Ticket> tickets;
  for (const auto& arena : arenas_.all()) {
    if (!arenas_.may_release_from(*arena, occasion)) continue;
    const Ticket ticket{arena->timeline(), arena->idle_until()};
    if (ticket.outstanding()) tickets.push_back(ticket);
  }
  return tickets;
}

bool Reclaimer::release_idle(Lock& lock, std::size_t target, Occasion occasion, bool unfinished_too,
                             std::chrono::milliseconds timeout) {
  if (!can_release()) return false;
  for (const Ticket& ticket : idle_tickets(occasion)) context_.streams.reached(*ticket.timeline, ticket.tick);
  for (const auto& arena : arenas_.all()) arena->return_borrowed();

  const WorkRunner::Busy busy(runner_);
  const std::uint64_t before = memory_.bytes_given_up;
  // Newest first. A pool that is still in use is only drawn on if nothing else has given anything.
  for (const bool pools_in_use : {false, true}) {
    if (memory_.bytes_given_up != before) break;
    for (std::size_t index = arenas_.all().size(); index-- > 0;) {
      Arena& arena = *arenas_.all()[index];
      if (arenas_.pools().exists(arena.pool()) != pools_in_use || !arenas_.may_release_from(arena, occasion)) continue;
      const Eviction which{.unfinished_too = unfinished_too && !arena.timeline()->is_stalled(),
                           .spares_tails = occasion != Occasion::shortage};
      drain(lock, arena, target, which, timeout);
    }
  }
  return memory_.bytes_given_up != before;
}

void Reclaimer::release_host(Lock& lock, Tier tier, std::size_t keep_bytes) {
  const WorkRunner::Busy busy(runner_);
  for (std::size_t index = arenas_.all().size(); index-- > 0;) {
    Arena& arena = *arenas_.all()[index];
    const std::size_t surplus = excess(memory_.quota.on_host().current(), keep_bytes);
    if (surplus == 0 || !can_release()) return;
    if (arena.tag().tier != tier || !arenas_.may_release_from(arena, Occasion::optional)) continue;
    const Eviction which{.unfinished_too = !arena.timeline()->is_stalled(), .kind = Extent::Kind::host};
    drain(lock, arena, excess(memory_.in_use(), surplus), which,
          std::chrono::milliseconds(context_.options.move_wait_ms));
  }
}

// An arena can have two kinds of memory, such as a pool's chunks and its mapped pages, and gives up one in each round.
void Reclaimer::drain(Lock& lock, Arena& arena, std::size_t target, Eviction which, std::chrono::milliseconds timeout) {
  // The lock is let go in a round, so a graph may have been captured into the pool since the caller judged it.
  const auto holds_graphs = [&] { return arenas_.pools().may_hold_graphs(arena.pool()); };
  const bool held_graphs = holds_graphs();
  for (int round = 0; round < 2 && can_release() && memory_.in_use() > target; ++round) {
    if (holds_graphs() && !held_graphs) return;
    which.bytes = memory_.in_use() - target;
    std::unique_ptr<Work> work = arena.release_idle(which);
    const std::uint64_t before = memory_.bytes_given_up;
    if (work != nullptr) runner_.perform(lock, std::move(work), timeout);
    if (memory_.bytes_given_up == before || arena.pool() != PoolId::none) continue;
    if (!arena.frees_on_stream()) return;
  }
}

bool Reclaimer::end_quarantine(Lock& lock) {
  std::unique_ptr<Work> work = memory_.driver.gone() ? nullptr : arenas_.policy().end_quarantine();
  if (work == nullptr) return false;
  runner_.perform(lock, std::move(work));
  return true;
}

bool Reclaimer::release_addresses(Lock& lock) {
  if (!can_release()) return false;
  for (const auto& arena : arenas_.all()) arena->release_addresses();
  return free_addresses(lock);
}

bool Reclaimer::free_addresses(Lock& lock) {
  const std::size_t before = memory_.addresses_to_free.size();
  if (before > 0) runner_.perform(lock, std::make_unique<FreeAddresses>(memory_));
  return memory_.addresses_to_free.size() < before;
}

void Reclaimer::trim(Lock& lock, std::size_t keep_bytes, Occasion occasion) {
  if (!can_release()) return;
  const std::size_t target = std::max(keep_bytes, memory_.reserve.floor());
  const auto over_target = [&] { return memory_.in_use() > target; };
  // Pending blocks first: once back in their arenas they may leave more of those idle.
  for (const Ticket& ticket : context_.pending.newest_tickets()) {
    if (over_target()) context_.streams.wait(lock, ticket, Device::kForever);
  }
  context_.collect_pending();
  end_quarantine(lock);
  // Handing a block back, to another arena or a driver's pool, can leave more to wait for, which takes a second round.
  for (int round = 0; round < 2 && over_target(); ++round) {
    const std::vector<Ticket> tickets = idle_tickets(occasion);
    if (round > 0 && tickets.empty()) break;
    for (const Ticket& ticket : tickets) context_.streams.wait(lock, ticket, Device::kForever);
    // On the second round, what other threads have freed meanwhile is claimed and waited for too.
    release_idle(lock, target, occasion, round > 0);
  }
  shed(lock, target);
  sweep(lock);
}

void Reclaimer::trim_pool(Lock& lock, PoolId pool) {
  if (!can_release()) return;
  const WorkRunner::Busy busy(runner_);
  wait_for_pending(lock, pool);
  for (std::size_t index = arenas_.all().size(); index-- > 0;) {
    Arena& arena = *arenas_.all()[index];
    if (arena.pool() != pool) continue;
    context_.streams.wait(lock, {arena.timeline(), arena.idle_until()}, Device::kForever);
    drain(lock, arena, 0, {});
  }
}

void Reclaimer::wait_for_pending(Lock& lock, PoolId pool) {
  std::vector<Ticket> tickets;
  context_.pending.for_each(SIZE_MAX, [&](const Block* block) {
    if (block->arena->pool() != pool) return true;
    for (const auto& [timeline, tick] : PendingBlocks::uses_of(block))
      tickets.push_back({timeline->shared_from_this(), tick});
    return true;
  });
  for (const Ticket& ticket : tickets) context_.streams.wait(lock, ticket, Device::kForever);
  context_.collect_pending();
}

void Reclaimer::trim_released_pools(Lock& lock, bool is_short) {
  if (!can_release()) return;
  {
    const WorkRunner::Busy busy(runner_);
    context_.collect_pending();
    std::vector<Arena*> arenas = arenas_.of_released_pools();
    const auto is_kept = [&](const Arena* arena) { return context_.keeps_idle_memory(*arena->timeline()); };
    std::size_t kept = 0;
    for (const Arena* arena : arenas) kept += is_kept(arena) ? idle_bytes(*arena) : 0;
    if (!is_short && !exceeds_free_memory(lock, kept)) std::erase_if(arenas, is_kept);
    for (Arena* arena : arenas) {
      drain(lock, *arena, 0, {.unfinished_too = !arena->timeline()->is_stalled(), .spares_tails = !is_short});
    }
  }
  // A job that allocates only within captures has no other chance to give the pools' addresses back.
  sweep(lock);
}

bool Reclaimer::exceeds_free_memory(Lock& lock, std::size_t bytes) {
  if (bytes == 0) return false;
  std::size_t free = 0;
  memory_.driver.require(unlocked(lock, [&] { return memory_.driver.call(&Device::available_memory, free); }),
                         "tell how much memory is free");
  return bytes > memory_.quota.memory_info(free).free + memory_.reserve.spare_bytes();
}

void Reclaimer::sweep(Lock& lock) {
  if (runner_.is_busy() || !can_release()) return;
  arenas_.sweep();
  free_addresses(lock);
}

// Gives up spares, as far as there are any, until no more than `target` is held.
void Reclaimer::shed(Lock& lock, std::size_t target) {
  if (!can_release() || memory_.reserve.spare_bytes() == 0 || memory_.quota.held() <= target) return;
  auto work = std::make_unique<MemoryWork>(memory_);
  work->transaction.release_spares(memory_.quota.held() - target);
  runner_.perform(lock, std::move(work));
}

// The reserve is held as what the strategy can use.
std::size_t Reclaimer::spare_unit() const {
  return arenas_.policy().strategy() == Strategy::planned ? memory_.page_size() : context_.options.alignment;
}

Refusal Reclaimer::top_up(Lock& lock) {
  const std::size_t floor = round_up(memory_.reserve.floor(), spare_unit());
  const auto kind = spare_unit() == memory_.page_size() ? Extent::Kind::device : Extent::Kind::chunk;
  if (const std::size_t reserved = memory_.quota.reserved().current(); reserved < floor) {
    const std::size_t room = memory_.quota.room();
    std::size_t bytes = round_up(floor - reserved, spare_unit());
    // The last page of a floor that is within the limit may not fit: beside chunks of odd sizes, or once they are gone.
    const bool may_fall_short = reserved % spare_unit() != 0 || memory_.reserve.secured() >= memory_.reserve.floor();
    if (may_fall_short && memory_.reserve.floor() <= reserved + room) {
      bytes = std::min(bytes, round_down(room, spare_unit()));
    }
    auto work = std::make_unique<MemoryWork>(memory_);
    work->transaction.add_spares(bytes, kind);
    if (const Refusal refusal = runner_.perform(lock, std::move(work)).answer.refusal) return refusal;
  }
  memory_.reserve.note_secured(std::min(floor, round_up(memory_.reserve.floor(), spare_unit())));
  return {};
}

Refusal Reclaimer::set_floor(Lock& lock, std::size_t bytes) {
  if (suspended_floor_) {
    suspended_floor_ = bytes;
    return {};
  }
  absl::Cleanup undo = [this, previous = memory_.reserve.floor()] { memory_.reserve.set_floor(previous); };
  memory_.reserve.set_floor(bytes);
  runner_.wait_for_others(lock);
  const Refusal refusal = top_up(lock);
  if (!refusal) std::move(undo).Cancel();
  return refusal;
}

void Reclaimer::suspend_floor() {
  if (!suspended_floor_) suspended_floor_ = memory_.reserve.floor();
  memory_.reserve.set_floor(0);
}

void Reclaimer::resume_floor() { memory_.reserve.set_floor(std::exchange(suspended_floor_, std::nullopt).value_or(0)); }

void Reclaimer::restore_reserve(Lock& lock) noexcept {
  const Reserve& reserve = memory_.reserve;
  if ((reserve.spare_bytes() == 0 && reserve.floor() == 0) || memory_.driver.gone()) return;
  try {
    // Memory that other threads are taking or releasing is not counted yet. Each of them calls this when it is done.
    reserve_is_stale_ = true;
    for (int round = 0; round < 3 && !runner_.has_work() && std::exchange(reserve_is_stale_, false); ++round) {
      const std::size_t floor = round_up(reserve.floor(), spare_unit());
      shed(lock, floor + memory_.quota.on_host().current() - reserve.host_bytes());
      if (!runner_.has_work() && top_up(lock)) {
        context_.log.write(LogLevel::info, "device %d: the reserve is short for now", memory_.driver.info().ordinal);
      }
    }
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::warning, "the reserve is not as it should be: %s", error.what());
  }
}

}  // namespace warmalloc::internal
