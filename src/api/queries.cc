// What an Allocator tells about itself.
#include <algorithm>
#include <utility>

#include "api/instance.h"
#include "support/invariant.h"

namespace warmalloc {

using namespace internal;  // NOLINT(google-build-using-namespace): this folder is the public face of that namespace.

Stats Allocator::stats() const {
  Core& core = instance_->core;
  const Locked locked(core.lock());
  const CoreState& state = core.state();
  const Context& context = state.context;
  const Arenas& arenas = state.arenas;
  const Meter& allocated = context.allocated;
  const Quota& quota = context.memory.quota;
  const Meter& reserved = quota.reserved();
  const Driver& driver = context.memory.driver;
  Stats stats;
  stats.strategy = arenas.policy().strategy();
  stats.phase = context.in_warmup() ? Phase::warmup : Phase::steady;
  stats.allocated = allocated.current();
  stats.pending = context.pending.bytes();
  stats.reserved = reserved.current();
  stats.on_host = quota.on_host().current();
  stats.asleep = context.memory.pages.asleep_bytes();
  stats.max_allocated = allocated.peak();
  stats.max_reserved = reserved.peak();
  stats.max_on_host = quota.on_host().peak();
  stats.max_allocated_in_warmup = allocated.peak_in_warmup();
  stats.max_allocated_after_warmup = allocated.peak_after_warmup();
  stats.max_reserved_in_warmup = reserved.peak_in_warmup();
  stats.max_reserved_after_warmup = reserved.peak_after_warmup();
  stats.limit = quota.limit();
  stats.reserve_floor = context.memory.reserve.floor();
  for (const auto& [end, range] : context.ranges_by_end) stats.address_space += range.range.size();
  stats.allocations = context.allocations;
  stats.waits = context.streams.host_waits();
  stats.stream_waits = context.streams.device_waits();
  stats.driver_calls = driver.calls();
  stats.handles = driver.handles();
  stats.handles_mapped = driver.handles_mapped();
  stats.driver_seconds = driver.seconds();
  stats.driver_time_is_priced = driver.info().is_simulated;
  stats.requested = state.requested.current();
  stats.max_requested = state.requested.peak();
  stats.frees = context.allocations - state.live.size();
  stats.saved = instance_->sleep.saved_bytes();
  stats.steps = context.marked_steps;
  stats.recoveries = state.recovery.recoveries();
  stats.out_of_memory_errors = state.out_of_memory_errors;
  stats.settled_driver_calls = state.runner.settled_driver_calls();
  stats.driver_call_reason = state.runner.driver_call_reason();
  arenas.policy().report(stats);
  state.overflow.report(stats);
  if (stats.strategy != context.options.strategy) {
    stats.no_plan_reason = "the device has no virtual memory calls, so auto_growth stands in";
  }
  return stats;
}

void Allocator::reset_peak_stats() {
  Core& core = instance_->core;
  const Locked locked(core.lock());
  CoreState& state = core.state();
  Quota& quota = state.context.memory.quota;
  for (Meter* meter : {&state.requested, &state.context.allocated, &quota.reserved(), &quota.on_host()}) {
    meter->reset_peaks();
  }
}

MemoryInfo Allocator::memory_info() const {
  Core& core = instance_->core;
  core.require_device();
  std::size_t free = 0;
  core.driver().require(core.driver().call(&Device::available_memory, free), "tell how much memory is free");
  const Locked locked(core.lock());
  return core.state().context.memory.quota.memory_info(free);
}

bool Allocator::owns(const void* pointer) const noexcept {
  Core& core = instance_->core;
  const Locked locked(core.lock());
  return core.state().live.find(reinterpret_cast<Address>(pointer)) != nullptr;
}

std::size_t Allocator::largest_free_block(Stream stream) const {
  Core& core = instance_->core;
  const Locked locked(core.lock());
  core.require_device();
  CoreState& state = core.state();
  const Arena* arena = state.arenas.find(*state.context.streams.identify(stream).timeline,
                                         state.arenas.pools().routed_to(stream), state.tags.current());
  return arena != nullptr && !state.tags.is_asleep(arena->tag().name) ? arena->largest_free() : 0;
}

std::vector<ChunkInfo> Allocator::chunks() const {
  Core& core = instance_->core;
  std::vector<ChunkInfo> chunks;
  {
    const Locked locked(core.lock());
    chunks = list_chunks(core.state());
  }
  std::ranges::sort(chunks, {}, &ChunkInfo::address);
  return chunks;
}

std::vector<PlanInfo> Allocator::plans() const {
  Core& core = instance_->core;
  const Locked locked(core.lock());
  return core.state().arenas.policy().plans();
}

Explanation Allocator::explain() const { return instance_->explainer.explain({}); }
Explanation Allocator::explain(const OutOfMemory& refusal) const {
  return instance_->explainer.explain(refusal.details());
}
void Allocator::set_notes_callback(NotesCallback callback) {
  instance_->explainer.set_notes_callback(std::move(callback));
}

void Allocator::add_observer(Observer observer) {
  if (!observer) throw Error(ErrorCode::invalid_argument, "an observer must not be empty");
  Core& core = instance_->core;
  const Core::Update update(core);
  CoreState& state = core.state();
  Context& context = state.context;
  // Work that is under way has claimed chunks, which it would later announce as returned.
  while (state.runner.has_work()) state.runner.wait_for_others(core.lock());
  for (const auto& [place, extent] : context.memory.pages.extents_in(kAllAddresses)) {
    if (!extent.is_asleep()) observer(context.describe_memory(MemoryEvent::Kind::mapped, place));
  }
  for (const auto& arena : state.arenas.all()) arena->announce_chunks(observer);
  observer({.kind = MemoryEvent::Kind::reserved, .size = context.memory.quota.reserved().current()});
  state.live.for_each([](Block* block) { block->plain = false; });
  context.observers.add(std::move(observer), /*sees_hits=*/true);
}

void Allocator::check_invariants() const {
  Core& core = instance_->core;
  const Locked locked(core.lock());
  const CoreState& state = core.state();
  state.context.memory.check();
  state.context.streams.check();
  state.context.pending.check();
  for (const auto& arena : state.arenas.all()) arena->check();
  std::size_t bytes = 0;
  state.live.for_each([&](const Block* block) {
    expect(block->state == Block::State::allocated, "a live block is allocated");
    expect(state.live.find(block->address) == block, "live blocks can be found");
    bytes += block->size;
  });
  expect(bytes == state.context.allocated.current(), "the live blocks add up to what is allocated");
  instance_->exports.check();
}

const Options& Allocator::options() const noexcept { return instance_->core.options(); }
Device& Allocator::device() const noexcept { return instance_->core.device(); }

}  // namespace warmalloc
