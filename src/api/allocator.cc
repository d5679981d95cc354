// An Allocator's life, its blocks and streams, how much memory it holds, and its sleep.
#include "warmalloc/allocator.h"

#include <algorithm>
#include <utility>

#include "api/instance.h"
#include "core/teardown.h"

namespace warmalloc {

using namespace internal;  // NOLINT(google-build-using-namespace): this folder is the public face of that namespace.

namespace {

std::size_t initial_reserve(const Allocator& allocator, std::size_t page_size) {
  const Options& options = allocator.options();
  if (options.initial_reserve != 0 || options.initial_reserve_fraction == 0) return options.initial_reserve;
  const MemoryInfo memory = allocator.memory_info();
  const auto part =
      static_cast<std::size_t>(static_cast<double>(memory.device_total) * options.initial_reserve_fraction);
  return round_down(std::min(excess(part, memory.outside), memory.free), std::max(2 * kMiB, page_size));
}

// Ending warmup never fails: what cannot be given back now goes at the next shortage or empty_cache.
void trim_after_warmup(Core& core) ABSL_EXCLUSIVE_LOCKS_REQUIRED(core.lock()) {
  core.state().trims_after_capture = core.driver().frozen();
  try {
    core.state().reclaimer.trim(core.lock(), 0, Occasion::optional);
  } catch (const Error& error) {
    core.log().write(LogLevel::warning, "warmup's idle memory stays reserved: %s", error.what());
  }
}

}  // namespace

Instance::Instance(std::shared_ptr<Device> device, const Options& options)
    : core(std::move(device), options),
      exports(core.state().context, core.lock(), [&tags = core.state().tags](const Block& block) {
        tags.require_awake(block.arena->tag().name, "share a block");
      }) {}

Instance::~Instance() {
  exports.stop();
  drain_streams(core.state().context, core.state().live);
  end_quarantine();
}

void Instance::end_quarantine() noexcept {
  const Locked locked(core.lock());
  core.state().reclaimer.end_quarantine(core.lock());
}

void Instance::catch_up() {
  if (imports.is_behind()) imports.catch_up();
  const Core::Update update(core);
  if (core.state().trims_after_capture) trim_after_warmup(core);
}

Allocator::Allocator(std::shared_ptr<Device> device, const Options& options)
    : instance_(std::make_unique<Instance>(std::move(device), options)) {
  Core& core = instance_->core;
  if (const std::size_t bytes = initial_reserve(*this, core.driver().info().page_size); bytes != 0) reserve(bytes);
  if (options.trace.empty()) return;
  auto warn = [&log = core.log()](const std::string& problem) { log.write(LogLevel::warning, "%s", problem); };
  instance_->recorder = open_recorder(options.trace, core.driver().info().ordinal, warn, options.alignment);
  if (Recorder* recorder = instance_->recorder.get()) {
    add_observer([recorder](const MemoryEvent& event) { recorder->record(event); });
  }
}

Allocator::~Allocator() = default;

// Blocks

void* Allocator::allocate(std::size_t bytes, Stream stream) {
  try {
    return instance_->core.allocate(bytes, stream);
  } catch (const OutOfMemory& refusal) {
    throw instance_->explainer.with_report(refusal);
  }
}

void* Allocator::allocate(const BlockRequest& request) {
  Core& core = instance_->core;
  const bool is_plain = request.pool == PoolId::none && !request.is_cold && !request.in_chunk;
  return is_plain ? core.allocate(request.bytes, request.stream) : core.allocate_slow(request);
}

void* Allocator::allocate(const BlockRequest& request, const std::function<bool()>& rescue) {
  return instance_->core.allocate_slow(request, rescue ? &rescue : nullptr);
}

void* Allocator::try_allocate(std::size_t bytes, Stream stream) noexcept {
  try {
    return instance_->core.allocate(bytes, stream);
  } catch (...) {
    return nullptr;
  }
}

bool Allocator::deallocate(void* pointer) noexcept {
  Core& core = instance_->core;
  if (pointer == nullptr || core.release(pointer)) return true;
  core.log().write(LogLevel::error, "cannot free %p: it was freed before, or is not a block of device %d's allocator",
                   pointer, core.driver().info().ordinal);
  return false;
}

// Streams

void Allocator::record_stream(void* pointer, Stream stream) { instance_->core.record_stream(pointer, stream, false); }
void Allocator::hand_over(void* pointer, Stream stream) { instance_->core.record_stream(pointer, stream, true); }
void Allocator::retire_stream(Stream stream) { instance_->core.retire_stream(stream); }

void Allocator::declare_permanent_stream(Stream stream) {
  Core& core = instance_->core;
  const Locked locked(core.lock());
  core.require_device();
  core.state().context.streams.declare_permanent(stream);
}

// How much memory is held

void Allocator::set_warmup(bool on) {
  Core& core = instance_->core;
  const Core::Update update(core);
  CoreState& state = core.state();
  state.context.observers.notify({.kind = on ? MemoryEvent::Kind::warmup_on : MemoryEvent::Kind::warmup_off});
  // Trimming first keeps warmup's chunks out of the peak that is reported for the time after it.
  if (state.context.in_warmup() && !on && state.arenas.policy().trims_after_warmup()) trim_after_warmup(core);
  const JobState before = state.context.job;
  state.context.apply(on ? JobEvent::warmup_on : JobEvent::warmup_off);
  const WorkRunner::Busy busy(state.runner);
  for (std::unique_ptr<Work>& work : state.arenas.policy().warmup_set(before)) {
    state.runner.perform(core.lock(), std::move(work));
  }
}

void Allocator::mark_step() {
  Core& core = instance_->core;
  const Locked locked(core.lock());
  CoreState& state = core.state();
  state.arenas.policy().step_marked();
  state.overflow.mark_step();
  ++state.context.marked_steps;
  state.context.observers.notify({.kind = MemoryEvent::Kind::step_marked});
  // Warmup may have been ended too early, by layers that looked like steps.
  if (state.context.marked_steps <= kUnsettledSteps && state.context.job != JobState::told)
    state.runner.forget_settled_calls();
  state.leak_watch.look(core.lock(), LeakWatch::Moment::mark);
}

void Allocator::empty_cache(std::size_t keep_bytes) {
  Core& core = instance_->core;
  if (!core.driver().frozen()) instance_->catch_up();
  const Core::Update update(core);
  CoreState& state = core.state();
  state.context.observers.notify({.kind = MemoryEvent::Kind::cache_emptied, .size = keep_bytes});
  if (state.context.frozen()) return;
  const auto emptying = state.context.emptying_cache();
  if (!state.context.in_warmup()) {
    state.context.emptied_from = std::max(state.context.emptied_from, state.context.memory.quota.reserved().current());
  }
  state.reclaimer.trim(core.lock(), keep_bytes);
}

void Allocator::reserve(std::size_t bytes) {
  Core& core = instance_->core;
  Refusal refusal;
  {
    const Core::Update update(core);
    core.require_device();
    refusal = core.state().reclaimer.set_floor(core.lock(), std::min(bytes, kMaxRequest));
  }
  if (refusal) throw instance_->explainer.with_report(core.refuse({.bytes = bytes}, *refusal));
}

void Allocator::set_limit(std::size_t bytes) {
  Core& core = instance_->core;
  const Core::Update update(core);
  Quota& quota = core.state().context.memory.quota;
  const std::size_t before = quota.ceiling();
  quota.set_limit(bytes);
  if (quota.ceiling() > before) core.state().arenas.policy().limit_raised();
}

void Allocator::set_out_of_memory_callback(OutOfMemoryCallback callback) {
  // The old callback may own blocks, so it is destroyed with `other`, after the lock is let go.
  auto other = callback ? std::make_shared<const OutOfMemoryCallback>(std::move(callback)) : nullptr;
  Core& core = instance_->core;
  const Locked locked(core.lock());
  core.state().callback.swap(other);
}

void Allocator::enable_peer_access(int peer) {
  Core& core = instance_->core;
  core.require_device();
  core.driver().require(core.driver().call(&Device::PeerAccess::enable_peer, peer), "open its memory to the peer");
  instance_->grant_to_peer(peer);
}

void Instance::grant_to_peer(int peer) {
  const std::lock_guard turn(peers_mutex);
  if (peer == core.driver().info().ordinal || std::ranges::count(granted_peers, peer) != 0) return;
  {
    const Locked locked(core.lock());
    core.state().runner.wait_for_quiet(core.lock());
    core.state().context.memory.grant_to_peer(peer);
  }
  imports.grant_to_peer(peer);
  granted_peers.push_back(peer);
}

// Sleep

void Allocator::begin_tag(const std::string& name, bool keep_contents) {
  Core& core = instance_->core;
  const Core::Update update(core);
  core.state().tags.begin(name, keep_contents);
}

void Allocator::end_tag() {
  Core& core = instance_->core;
  const Core::Update update(core);
  core.state().tags.end();
}

SleepReport Allocator::sleep(const std::vector<std::string>& tags, HostMemory host_memory) {
  return Sleep::change({&instance_->sleep}, {Sleep::Direction::sleep, tags, host_memory});
}

void Allocator::wake(const std::vector<std::string>& tags) {
  Sleep::change({&instance_->sleep}, {Sleep::Direction::wake, tags});
}

}  // namespace warmalloc
