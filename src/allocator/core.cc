// Requests that leave the fast path, and the calls that steer them.
#include "allocator/core.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"

namespace warmalloc::internal {
namespace {

Device& checked(const std::shared_ptr<Device>& device, const Options& options) {
  if (device == nullptr) throw Error(ErrorCode::invalid_argument, "an allocator needs a device, not null");
  validate(options);
  return *device;
}

std::size_t initial_reserve(const Options& options, Ledger& ledger) {
  if (options.initial_reserve != 0 || options.initial_reserve_fraction == 0) return options.initial_reserve;
  const MemoryInfo memory = ledger.memory_info();
  const auto part =
      static_cast<std::size_t>(static_cast<double>(memory.device_total) * options.initial_reserve_fraction);
  return round_down(std::min(excess(part, memory.outside), memory.free), std::max(2 * kMiB, ledger.info().page_size));
}

}  // namespace

Core::Core(std::shared_ptr<Device> device, const Options& options)
    : alignment_mask_(options.alignment - 1),
      device_(std::move(device)),
      context_(checked(device_, options), options),
      policy_(make_policy(context_)) {
  default_arena_ = &arenas_.open(streams_.default_stream(), PoolId::none);
  if (const std::size_t bytes = initial_reserve(options, ledger_); bytes != 0) reserve(bytes);
  const DeviceInfo& info = ledger_.info();
  if (!options.trace.empty()) {
    recorder_ = open_recorder(
        options.trace, info.ordinal,
        [log = context_.log](const std::string& problem) { log.write(LogLevel::warning, "%s", problem); },
        options.alignment);
  }
  plain_frees_ = !policy_->trims_at_every_free() && recorder_ == nullptr;
  fast_request_limit_ = recorder_ == nullptr ? kMaxRequest : 0;
  context_.log.write(LogLevel::info, "device %d (%s) uses %s", info.ordinal, info.name, to_string(policy_->strategy()));
}

Core::~Core() { drain_streams(); }

void Core::require_device() const {
  if (!ledger_.device_gone()) return;
  throw Error(ErrorCode::no_device,
              absl::StrFormat("device %d is out of reach: the process is exiting, or was forked after it "
                              "had used the device",
                              ledger_.info().ordinal));
}

void* Core::allocate_slow(std::size_t bytes, Stream stream) {
  if (bytes == 0) return nullptr;
  require_device();
  if (bytes > kMaxRequest) {
    ++out_of_memory_errors_;
    throw out_of_memory(bytes, OutOfMemory::Cause::device);
  }
  const auto [timeline, capturing] = streams_.identify(stream);
  const PoolId pool = arenas_.pool_for(stream);
  if (capturing && pool == PoolId::none) {
    throw Error(ErrorCode::unsupported,
                "the stream is being captured into a graph, which needs addresses of its own; bracket the "
                "capture with Allocator::begin_capture and end_capture");
  }

  // A request that had to release memory may have left the reserve short, or spare pages over.
  const absl::Cleanup tidy = [&]() noexcept { restore_reserve(); };
  Block* block = obtain(bytes, timeline, pool);
  block->plain = plain_frees_ && timeline->life == Timeline::Life::permanent && !block->arena->frees_on_stream();
  void* pointer = hand_out(block, bytes);
  if (recorder_ != nullptr) {
    trace_ids_[block] = allocations_;
    recorder_->allocated(allocations_, bytes, timeline->number, pool);
  }
  return pointer;
}

Block* Core::obtain(std::size_t bytes, const std::shared_ptr<Timeline>& timeline, PoolId pool) {
  const std::size_t size = rounded(bytes);
  Attempt attempt{.bytes = bytes, .activity_seen = activity()};
  for (;;) {
    if (!arenas_.capture_open()) shared_.reclaim();
    require_device();
    Arena& arena = arena_for(timeline, pool);
    if (Block* block = arena.take(size)) return block;
    if (size > ledger_.ceiling()) {
      recover(attempt,
              ledger_.limit() != 0 && size > ledger_.limit() ? OutOfMemory::Cause::limit : OutOfMemory::Cause::device);
      continue;
    }

    Chores chores;
    attempt.leeway.may_release = !arenas_.capture_open();
    const Growth growth = arena.grow(size, attempt.leeway, chores);
    if (growth.block != nullptr) return growth.block;
    if (growth.refusal) {
      recover(attempt, *growth.refusal);
    } else if (growth.wait.outstanding()) {
      attempt.leeway.may_wait = wait_to_save_memory(attempt, arena, growth.wait);
    } else {
      run(chores);
    }
  }
}

Arena& Core::arena_for(const std::shared_ptr<Timeline>& timeline, PoolId pool) {
  if (Arena* arena = arenas_.find(*timeline, pool)) return *arena;
  sweep_if_due();
  return arenas_.open(timeline, pool);
}

void Core::sweep() {
  if (chores_running_ > 0 || arenas_.capture_open()) return;
  for (const auto& timeline : streams_.all()) {
    if (timeline->life != Timeline::Life::permanent) streams_.reached(*timeline, timeline->fenced);
  }
  arenas_.sweep();
  streams_.sweep();
  next_sweep_ = 2 * (streams_.all().size() + arenas_.entries().size()) + kFirstSweep;
}

// Streams and pools come and go. Sweeping each time that their number has doubled keeps both memory and time linear.
void Core::sweep_if_due() {
  if (streams_.all().size() + arenas_.entries().size() >= next_sweep_) sweep();
}

void Core::release_slow(Block* block) noexcept {
  try {
    if (recorder_ != nullptr) recorder_->freed(trace_ids_.extract(block).mapped());
    if (ledger_.device_gone()) return;

    Arena& arena = *block->arena;
    Timeline& own = timeline_of(arena.clock());
    const bool capture_open = arenas_.capture_open();
    if (std::exchange(block->handed_over, false)) return shared_.hold(block);  // Its own stream may be gone.
    // A free that is queued on the stream has to wait if it cannot be queued now, or should not be yet.
    // It is then queued on the default stream, which so need not be waited for.
    const bool queued_elsewhere = shared_.is_shared(block) && &own != streams_.default_stream().get();
    if (arena.frees_on_stream() && (queued_elsewhere || capture_open || own.life == Timeline::Life::ended)) {
      shared_.add_use(block, std::static_pointer_cast<Timeline>(arena.clock()));
    }
    const bool is_shared = shared_.is_shared(block);
    Streams::begin_free(own);
    if (is_shared) {
      shared_.hold(block);
    } else {
      arena.put(block);
    }
    if (own.life == Timeline::Life::transient && own.fenced < own.now) streams_.end_free(own);

    if (capture_open || ledger_.device_gone()) return;
    if (is_shared) shared_.reclaim();
    if (policy_->trims_at_every_free() && release_finished(ledger_.floor(), Occasion::trim)) restore_reserve();
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::error, "a freed block stays reserved: %s", error.what());
  }
}

bool Core::deallocate(void* pointer) noexcept {
  if (pointer == nullptr || release(pointer)) return true;
  context_.log.write(LogLevel::error, "cannot free %p: it was freed before, or is not a block of device %d's allocator",
                     pointer, ledger_.info().ordinal);
  return false;
}

bool Core::owns(const void* pointer) noexcept {
  const std::lock_guard guard(lock_);
  return live_.find(reinterpret_cast<Address>(pointer)) != nullptr;
}

void Core::record_stream(void* pointer, Stream stream, bool hand_over) {
  if (pointer == nullptr) return;
  const std::lock_guard guard(lock_);
  Block* block = live_.find(reinterpret_cast<Address>(pointer));
  if (block == nullptr) {
    throw Error(ErrorCode::invalid_pointer,
                absl::StrFormat("cannot record a stream for %p: it has been freed, or is not a block of "
                                "device %d's allocator",
                                pointer, ledger_.info().ordinal));
  }
  if (ledger_.device_gone()) return;
  const std::shared_ptr<Timeline> timeline = streams_.identify(stream).timeline;
  if (timeline != block->arena->clock()) shared_.add_use(block, timeline);
  if (hand_over) block->handed_over = timeline != block->arena->clock();
  if (recorder_ != nullptr) recorder_->used(trace_ids_[block], timeline->number);
  sweep_if_due();
}

void Core::declare_permanent_stream(Stream stream) {
  const std::lock_guard guard(lock_);
  require_device();
  streams_.declare_permanent(stream);
}

void Core::retire_stream(Stream stream) {
  const std::lock_guard guard(lock_);
  if (!ledger_.device_gone()) streams_.retire(stream);
}

void Core::set_warmup(bool on) {
  const std::lock_guard guard(lock_);
  if (recorder_ != nullptr) recorder_->warmup_set(on);
  // Trimming first keeps warmup's chunks out of the peak that is reported for the time after it.
  if (context_.warmup && !on && policy_->trims_after_warmup()) trim_after_warmup();
  context_.set_warmup(on);
  policy_->warmup_set(on);
}

void Core::enable_peer_access(int peer) {
  const std::lock_guard guard(lock_);
  require_device();
  ledger_.require(ledger_.observe(device_->enable_peer(peer)), "open its memory to the peer");
  for (const ArenaSet::Entry& entry : arenas_.entries()) entry.arena->regrant();
}

PoolId Core::create_pool() {
  const std::lock_guard guard(lock_);
  return arenas_.create_pool();
}

void Core::begin_capture(PoolId pool, Allocator::StreamFilter filter, std::optional<Stream> stream) {
  const std::lock_guard guard(lock_);
  std::shared_ptr<Timeline> timeline;
  // Once its capture has begun, a stream may no longer tell its id.
  if (stream && !ledger_.device_gone()) timeline = streams_.identify(*stream).timeline;
  arenas_.begin_capture(pool, std::move(filter));
  if (timeline != nullptr) timeline->in_capture = true;
  if (recorder_ != nullptr) recorder_->capture_begun(pool);
  fast_request_limit_ = 0;
  streams_.set_capture_open(true);
}

void Core::end_capture(PoolId pool) {
  const std::lock_guard guard(lock_);
  arenas_.end_capture(pool);
  if (recorder_ != nullptr) recorder_->capture_ended(pool);
  capture_ended();
}

void Core::begin_routing(PoolId pool, Allocator::StreamFilter filter) {
  const std::lock_guard guard(lock_);
  arenas_.begin_routing(pool, std::move(filter));
  fast_request_limit_ = 0;
}

void Core::end_routing(PoolId pool) {
  const std::lock_guard guard(lock_);
  arenas_.end_routing(pool);
  capture_ended();
}

void Core::release_pool(PoolId pool) {
  const std::lock_guard guard(lock_);
  arenas_.release_pool(pool);
  if (recorder_ != nullptr) recorder_->pool_released(pool);
  capture_ended();
}

void Core::capture_ended() {
  const bool open = arenas_.capture_open();
  fast_request_limit_ = arenas_.has_routes() || recorder_ != nullptr || ledger_.device_gone() ? 0 : kMaxRequest;
  streams_.set_capture_open(open);
  streams_.capture_ended();
  if (!open && std::exchange(trim_after_capture_, false)) trim_after_warmup();
}

// Ending warmup never fails: what cannot be given back now goes at the next shortage or empty_cache.
void Core::trim_after_warmup() {
  trim_after_capture_ = arenas_.capture_open();
  try {
    trim(0);
  } catch (const Error& error) {
    context_.log.write(LogLevel::warning, "warmup's idle memory stays reserved: %s", error.what());
  }
}

void Core::flush_trace() noexcept {
  const std::lock_guard guard(lock_);
  if (recorder_ != nullptr) recorder_->flush();
}

void Core::abandon_device() noexcept {
  const std::lock_guard guard(lock_);
  ledger_.abandon_device();
  fast_request_limit_ = 0;
}

void Core::after_fork_in_child() noexcept {
  // The file is the parent's. Destroying the recorder would write the parent's buffer to it a second time.
  [[maybe_unused]] const Recorder* leaked = recorder_.release();
  lock_.unlock();
  abandon_device();
}

}  // namespace warmalloc::internal
