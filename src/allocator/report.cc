// What the allocator tells about itself.
#include <algorithm>

#include "allocator/core.h"

namespace warmalloc::internal {

Stats Core::stats() {
  const std::lock_guard guard(lock_);
  const Meter& allocated = context_.allocated;
  const Meter& reserved = ledger_.reserved();
  Stats stats;
  stats.strategy = policy_->strategy();
  stats.phase = context_.warmup ? Phase::warmup : Phase::steady;
  stats.requested = requested_.current();
  stats.allocated = allocated.current();
  stats.pending = shared_.pending_bytes();
  stats.reserved = reserved.current();
  stats.on_host = ledger_.on_host().current();
  stats.max_requested = requested_.peak();
  stats.max_allocated = allocated.peak();
  stats.max_reserved = reserved.peak();
  stats.max_on_host = ledger_.on_host().peak();
  stats.max_allocated_in_warmup = allocated.peak_in_warmup();
  stats.max_allocated_after_warmup = allocated.peak_after_warmup();
  stats.max_reserved_in_warmup = reserved.peak_in_warmup();
  stats.max_reserved_after_warmup = reserved.peak_after_warmup();
  stats.limit = ledger_.limit();
  stats.reserve_floor = ledger_.floor();
  stats.allocations = allocations_;
  stats.frees = frees();
  stats.driver_calls = ledger_.driver_calls();
  stats.waits = waits_;
  stats.out_of_memory_errors = out_of_memory_errors_;
  policy_->report(stats);
  if (stats.strategy != context_.options.strategy) {
    stats.no_plan_reason = "the device has no virtual memory calls, so auto_growth stands in";
  }
  return stats;
}

void Core::reset_peak_stats() {
  const std::lock_guard guard(lock_);
  for (Meter* meter : {&requested_, &context_.allocated, &ledger_.reserved(), &ledger_.on_host()}) meter->reset_peaks();
}

MemoryInfo Core::memory_info() {
  const std::lock_guard guard(lock_);
  require_device();
  return ledger_.memory_info();
}

std::size_t Core::largest_free_block(Stream stream) {
  const std::lock_guard guard(lock_);
  require_device();
  Arena* arena = arenas_.find(*streams_.identify(stream).timeline, arenas_.pool_for(stream));
  return arena != nullptr ? arena->largest_free() : 0;
}

std::vector<ChunkInfo> Core::chunks() {
  std::vector<ChunkInfo> chunks;
  {
    const std::lock_guard guard(lock_);
    for (const ArenaSet::Entry& entry : arenas_.entries()) {
      std::size_t next = chunks.size();
      entry.arena->list(chunks);
      for (; next < chunks.size(); ++next) {
        chunks[next].stream = entry.arena->clock()->handle;
        chunks[next].pool = entry.pool;
      }
    }
  }
  std::sort(chunks.begin(), chunks.end(), [](const auto& a, const auto& b) { return a.address < b.address; });
  return chunks;
}

std::vector<PlanInfo> Core::plans() {
  const std::lock_guard guard(lock_);
  return policy_->plans();
}

}  // namespace warmalloc::internal
