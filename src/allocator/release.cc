// Waiting for streams, and giving memory back.
#include <algorithm>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "allocator/core.h"

namespace warmalloc::internal {

void Core::run(Chores& chores) {
  if (chores.empty()) return;
  std::size_t done = 0;
  DeviceStatus status;
  ++chores_running_;
  if (!ledger_.device_gone()) {
    const Unlocked unlocked(lock_);
    while (done < chores.size() && (status = chores[done]->run(*device_)).ok()) ++done;
  }
  --chores_running_;
  status = ledger_.observe(status);
  for (std::size_t i = 0; i < chores.size(); ++i) chores[i]->settle(i < done);
  chores.clear();
  ledger_.require(status, "release memory");
}

// Returns whether the stream got there.
bool Core::wait(const Ticket& ticket, std::chrono::milliseconds timeout) {
  Timeline& timeline = timeline_of(ticket.clock);
  if (streams_.reached(timeline, ticket.tick)) return true;
  if (arenas_.capture_open() || ledger_.device_gone()) return false;
  const std::optional<Timeline::Mark> mark = streams_.mark_for(timeline, ticket.tick);
  if (!mark) return false;

  DeviceStatus status;
  ++waits_;
  ++timeline.waiters;
  {
    const Unlocked unlocked(lock_);
    status = device_->wait_fence(mark->fence, timeout);
  }
  --timeline.waiters;
  if (status.code == DeviceStatus::Code::not_ready) return false;
  ledger_.require(ledger_.observe(status), "wait for a stream");
  streams_.complete(timeline, mark->tick);
  return true;
}

// A wait that only saves memory. It times out, because a collective on that stream may need this thread's next launch.
bool Core::wait_to_save_memory(Attempt& attempt, const Arena& arena, const Ticket& ticket) {
  constexpr int kMaxContestedWaits = 4;
  if (count_round(attempt) > kMaxContestedWaits) return false;
  Timeline& timeline = timeline_of(ticket.clock);
  if (streams_.reached(timeline, ticket.tick)) return true;
  // Blocks that are pending in every step would cost a wait in every step, so a settled job gets memory for them.
  if (!context_.warmup && shared_.pending_bytes_of(arena) >= attempt.bytes) return false;
  if (timeline.stalled_at > timeline.done || context_.options.move_wait_ms <= 0) return false;
  if (wait(ticket, std::chrono::milliseconds(context_.options.move_wait_ms))) return true;
  timeline.stalled_at = ticket.tick;
  return false;
}

// What stands between the idle memory and its release.
std::vector<Ticket> Core::idle_tickets(Occasion occasion) {
  std::vector<Ticket> tickets;
  for (const ArenaSet::Entry& entry : arenas_.entries()) {
    if (!arenas_.may_release_from(entry)) continue;
    const Ticket ticket{entry.arena->clock(), entry.arena->idle_until(occasion)};
    if (ticket.outstanding()) tickets.push_back(ticket);
  }
  return tickets;
}

// Takes from the arenas, down to `target`, the idle memory that needs no wait. Returns whether there was any.
bool Core::release_finished(std::size_t target, Occasion occasion) {
  if (arenas_.capture_open()) return false;
  for (const Ticket& ticket : idle_tickets(occasion)) streams_.reached(timeline_of(ticket.clock), ticket.tick);
  if (ledger_.device_gone()) return false;

  const std::uint64_t before = ledger_.releases();
  std::size_t wanted = excess(ledger_.held() - ledger_.ballast(), target);
  Chores chores;
  for (auto entry = arenas_.entries().rbegin(); entry != arenas_.entries().rend() && wanted > 0; ++entry) {
    if (arenas_.may_release_from(*entry)) wanted = excess(wanted, entry->arena->release_idle(wanted, occasion, chores));
  }
  run(chores);
  return ledger_.releases() != before;
}

void Core::trim(std::size_t keep_bytes) {
  if (arenas_.capture_open() || ledger_.device_gone()) return;
  const absl::Cleanup tidy = [&]() noexcept { restore_reserve(); };
  const std::size_t target = std::max(keep_bytes, ledger_.floor());
  const auto over_target = [&] { return ledger_.held() - ledger_.ballast() > target; };

  // Pending blocks first: once back in their arenas they may leave more of those idle.
  for (const Ticket& ticket : shared_.newest_tickets()) {
    if (over_target()) wait(ticket, Device::kForever);
  }
  if (!arenas_.capture_open() && !ledger_.device_gone()) shared_.reclaim();
  // Giving a block back to a driver's pool can itself queue a free, which takes a second round.
  for (int round = 0; round < 2 && over_target(); ++round) {
    const std::vector<Ticket> tickets = idle_tickets(Occasion::trim);
    if (round > 0 && tickets.empty()) break;
    for (const Ticket& ticket : tickets) wait(ticket, Device::kForever);
    release_finished(target, Occasion::trim);
  }
  if (arenas_.capture_open()) return;
  Chores chores;
  ledger_.shed(target, chores);
  run(chores);
  sweep();
}

// Brings the ballast to what the reserve needs. If that fails, the next slow request tries again.
void Core::restore_reserve() noexcept {
  if ((ledger_.ballast() == 0 && ledger_.floor() == 0) || ledger_.device_gone()) return;
  try {
    Chores chores;
    if (!arenas_.capture_open()) ledger_.shed_surplus(chores);
    run(chores);
    // Memory on its way out is still on the books, and whoever is releasing it will come here afterwards.
    if (chores_running_ == 0 && !ledger_.device_gone() && ledger_.top_up()) {
      context_.log.write(LogLevel::info, "device %d: the reserve is short for now", ledger_.info().ordinal);
    }
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::warning, "the reserve is not as it should be: %s", error.what());
  }
}

void Core::empty_cache(std::size_t keep_bytes) {
  const std::lock_guard guard(lock_);
  if (recorder_ != nullptr) recorder_->cache_emptied(keep_bytes);
  if (arenas_.capture_open()) return;
  trim(keep_bytes);
  context_.allocated.reset_high_water();
}

void Core::reserve(std::size_t bytes) {
  const std::lock_guard guard(lock_);
  require_device();
  const bool as_pages = policy_->strategy() == Strategy::planned;
  const std::size_t previous = ledger_.floor();
  absl::Cleanup undo = [&]() noexcept {
    ledger_.set_floor(previous, as_pages);
    restore_reserve();
  };
  ledger_.set_floor(std::min(bytes, kMaxRequest), as_pages);
  if (const Refusal refusal = ledger_.top_up()) {
    std::move(undo).Invoke();
    ++out_of_memory_errors_;
    throw out_of_memory(bytes, *refusal);
  }
  std::move(undo).Cancel();
  restore_reserve();
}

void Core::set_limit(std::size_t bytes) {
  const std::lock_guard guard(lock_);
  ledger_.set_limit(bytes);
  restore_reserve();  // The limit before may have kept it short.
}

// The memory is about to go, live blocks included, so every stream that may still use any of it is waited for.
void Core::drain_streams() noexcept {
  streams_.set_capture_open(false);
  streams_.capture_ended();
  bool drained = true;
  const auto fence = [&](Timeline& timeline) {
    if (std::exchange(timeline.has_last_fence, true)) return;
    const Tick tick = Streams::begin_free(timeline);
    streams_.end_free(timeline);
    drained = drained && timeline.fenced >= tick;
  };
  // A transient stream without live blocks may be gone, but its frees have their fences already.
  for (const auto& timeline : streams_.all()) {
    if (timeline->life == Timeline::Life::permanent && allocations_ > 0) fence(*timeline);
  }
  live_.for_each([&](const Block* block) {
    if (!block->handed_over) fence(timeline_of(block->arena->clock()));
    shared_.for_each_use(block, fence);
  });
  for (const auto& timeline : streams_.all()) {
    if (timeline->life == Timeline::Life::transient && timeline->fenced < timeline->now) drained = false;
    if (timeline->marks.empty()) continue;
    const auto wait = [&] { return device_->wait_fence(timeline->marks.back().fence, Device::kForever); };
    drained = drained && ledger_.tear_down(wait);
  }
  if (drained || ledger_.device_gone()) return;
  context_.log.write(LogLevel::error,
                     "device %d keeps the allocator's memory: a stream that may still use it could not be waited for",
                     ledger_.info().ordinal);
  ledger_.abandon_device();
}

}  // namespace warmalloc::internal
