#include "warmalloc/replay.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "replay/replay_device.h"
#include "warmalloc/allocator.h"
#include "warmalloc/errors.h"

namespace warmalloc {
namespace internal {
namespace {

using Kind = TraceEvent::Kind;

constexpr std::size_t kProgressInterval = std::size_t{1} << 14U;
constexpr std::size_t kNotablePeakRise = std::size_t{2} << 20U;

bool holds(const Trace& trace, Kind kind) {
  return std::ranges::find(trace.events, kind, &TraceEvent::kind) != trace.events.end();
}

Options suited_to(const Trace& trace, Options options) {
  options.trace.clear();  // Replaying a recording must not overwrite it.
  options.alignment = std::max(options.alignment, trace.alignment);
  return options;
}

void mark_settled_steps(ReplayResult& result) {
  std::size_t peak = 0;
  bool previous_rose = true;
  for (ReplayStep& step : result.steps) {
    const bool rose = &step == &result.steps.front() || step.max_requested > peak + kNotablePeakRise;
    peak = std::max(peak, step.max_requested);
    step.settled = !step.warming && !rose && !previous_rose;
    previous_rose = rose;
    if (step.settled) ++result.settled_steps;
    if (step.settled && step.busy()) ++result.busy_steps;
  }
}

class Replayer {
 public:
  Replayer(const Trace& trace, const Options& options, const ReplaySettings& settings, ReplayDevice& device)
      : trace_(trace),
        settings_(settings),
        device_(device),
        allocator_(device.device(), suited_to(trace, options)),
        blocks_(trace.slots),
        pools_(trace.pools, PoolId::none),
        trace_ends_warmup_(holds(trace, Kind::warmup_off)),
        events_per_point_(settings.timeline_points == 0 ? 0 : trace.events.size() / settings.timeline_points + 1) {
    for (const Stream stream : device.streams()) {
      if (stream != nullptr) allocator_.declare_permanent_stream(stream);
    }
  }

  ReplayResult run() && {
    try {
      for (const TraceEvent& event : trace_.events) {
        apply(event);
        observe(event);
      }
    } catch (const OutOfMemory& error) {
      result_.completed = false;
      result_.out_of_memory = error.what();
    } catch (const Error& error) {
      throw Error(error.code(), absl::StrFormat("event %d: %s", result_.events + 1, error.what()));
    }
    if (result_.completed && !result_.steps.empty() && trace_.events.back().kind != Kind::step) end_step();
    if (events_per_point_ != 0 && result_.events % events_per_point_ != 0) end_point();
    mark_settled_steps(result_);
    result_.stats = allocator_.stats();
    result_.plans = allocator_.plans();
    return std::move(result_);
  }

 private:
  void apply(const TraceEvent& event) {
    switch (event.kind) {
      case Kind::allocate: allocate(event); break;
      case Kind::free:
        allocator_.deallocate(touched_block(event));
        blocks_[event.slot] = nullptr;
        requested_ -= event.bytes;
        break;
      case Kind::use: allocator_.record_stream(touched_block(event), stream(event)); break;
      case Kind::step: end_step(); break;
      case Kind::warmup_on:
        allocator_.set_warmup(true);
        warming_ = step_.warming = true;
        break;
      case Kind::warmup_off:
        allocator_.set_warmup(false);
        warmup_ended(allocator_.stats());
        break;
      case Kind::empty_cache: allocator_.empty_cache(event.bytes); break;
      case Kind::begin_capture:
        allocator_.begin_capture(pool(event), [this, number = event.pool](Stream) { return wanted_pool_ == number; });
        break;
      case Kind::end_capture: allocator_.end_capture(pool(event)); break;
      case Kind::release_pool: allocator_.release_pool(pool(event)); break;
    }
  }

  void allocate(const TraceEvent& event) {
    require(event.slot < blocks_.size() && blocks_[event.slot] == nullptr, "its slot is out of range or taken");
    wanted_pool_ = event.pool;
    void* block = blocks_[event.slot] = allocator_.allocate(event.bytes, stream(event));
    wanted_pool_ = 0;
    if (device_.lagging()) device_.queue_work(event, block);
    requested_ += event.bytes;
    step_.max_requested = std::max(step_.max_requested, requested_);
  }

  void* touched_block(const TraceEvent& event) {
    require(event.slot < blocks_.size() && blocks_[event.slot] != nullptr, "its slot holds no block");
    if (device_.lagging()) device_.queue_work(event, blocks_[event.slot]);
    return blocks_[event.slot];
  }

  Stream stream(const TraceEvent& event) const {
    require(event.stream < device_.streams().size(), "its stream is out of range");
    return device_.streams()[event.stream];
  }

  PoolId pool(const TraceEvent& event) {
    require(event.pool != 0 && event.pool < pools_.size(), "its pool is out of range");
    if (pools_[event.pool] == PoolId::none) pools_[event.pool] = allocator_.create_pool();
    return pools_[event.pool];
  }

  static void require(bool holds, const char* otherwise) {
    if (!holds) throw Error(ErrorCode::invalid_trace, otherwise);
  }

  void observe(const TraceEvent& event) {
    // Where the trace never ends warmup, the strategy may do so by itself.
    if (warming_ && !trace_ends_warmup_ && event.kind == Kind::allocate) {
      if (const Stats now = allocator_.stats(); now.phase != Phase::warmup) warmup_ended(now);
    }
    ++result_.events;
    if (events_per_point_ != 0) {
      point_.requested = std::max(point_.requested, requested_);
      point_.reserved = std::max(point_.reserved, allocator_.stats().reserved);
      if (result_.events % events_per_point_ == 0) end_point();
    }
    if (settings_.progress && result_.events % kProgressInterval == 0) {
      settings_.progress(static_cast<double>(result_.events) / static_cast<double>(trace_.events.size()));
    }
  }

  void warmup_ended(const Stats& now) {
    // The first whole step after warmup may still settle a plan.
    const bool in_mid_step = now.allocations > before_step_.allocations;
    if (warming_ && in_mid_step) next_step_is_warming_ = true;
    warming_ = false;
    if (result_.warmup_end) return;
    result_.warmup_end = result_.events;
    result_.stats_at_warmup_end = now;
  }

  void end_step() {
    const Stats now = allocator_.stats();
    step_.reserved = now.reserved;
    step_.driver_calls = now.driver_calls - before_step_.driver_calls;
    step_.waits = now.waits - before_step_.waits;
    step_.pages_moved = now.pages_moved - before_step_.pages_moved;
    const bool warming = std::exchange(next_step_is_warming_, false) || warming_;
    result_.steps.push_back(std::exchange(step_, {.max_requested = requested_, .warming = warming}));
    before_step_ = now;
  }

  void end_point() {
    point_.event = result_.events;
    result_.timeline.push_back(std::exchange(point_, {}));
  }

  const Trace& trace_;
  const ReplaySettings& settings_;
  ReplayDevice& device_;
  std::uint32_t wanted_pool_ = 0;  // Read by the allocator's capture filters.
  Allocator allocator_;
  std::vector<void*> blocks_;
  std::vector<PoolId> pools_;
  const bool trace_ends_warmup_;
  const std::size_t events_per_point_;

  ReplayResult result_;
  std::size_t requested_ = 0;
  bool warming_ = true;
  bool next_step_is_warming_ = false;
  ReplayStep step_{.warming = true};
  Stats before_step_;
  TimelinePoint point_;
};

}  // namespace
}  // namespace internal

ReplayResult replay(const Trace& trace, const Options& options, const ReplaySettings& settings) {
  internal::ReplayDevice device(trace, settings);
  ReplayResult result = internal::Replayer(trace, options, settings, device).run();
  // Only now, so that the allocator's destructor is held to the rules too.
  device.require_no_violations();
  return result;
}

}  // namespace warmalloc
