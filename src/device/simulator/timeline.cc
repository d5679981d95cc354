#include "device/simulator/timeline.h"

#include <algorithm>
#include <bit>

namespace warmalloc::internal::simulator {
namespace {

constexpr DeviceStatus kNotReady{DeviceStatus::Code::not_ready, "the fence has not completed"};

// Far from the small numbers that traces and tests use as handles.
constexpr std::uintptr_t kFirstHandle = 0x5700'0000'0000;

bool is_blocked(const Mark& mark) { return !has_passed(mark) && mark.queue->blocked; }

}  // namespace

std::shared_ptr<Queue> Timeline::new_queue() {
  auto queue = std::make_shared<Queue>();
  queue->id = ++last_id_;
  return queue;
}

Stream Timeline::create_stream() {
  std::shared_ptr<Queue> queue = new_queue();
  auto* stream = std::bit_cast<Stream>(kFirstHandle + queue->id * kAlignment);
  if (!spare_handles_.empty()) {
    stream = spare_handles_.back();
    spare_handles_.pop_back();
  }
  streams_[stream] = std::move(queue);
  return stream;
}

void Timeline::destroy_stream(Stream stream) {
  if (stream == nullptr) return violations_.add("the default stream cannot be destroyed");
  const std::shared_ptr<Queue> queue = find(stream);
  if (!queue) return;
  if (queue->capturing) set_capturing(stream, false);
  streams_[stream] = nullptr;
  spare_handles_.push_back(stream);
}

std::shared_ptr<Queue> Timeline::find(Stream stream, std::uint64_t id) {
  const auto [entry, is_new] = streams_.try_emplace(stream);
  if (is_new) entry->second = new_queue();
  if (entry->second && (id == 0 || id == entry->second->id)) return entry->second;
  violations_.add(entry->second ? "the stream was destroyed, and its handle names another" : kDeadStream.message,
                  std::bit_cast<Address>(stream));
  return nullptr;
}

Mark Timeline::extend(const std::shared_ptr<Queue>& queue) {
  if (queue->finished == queue->end) unfinished_.push_back(queue);
  queue->end = ++now_;
  return {queue, now_};
}

Mark Timeline::mark(const std::shared_ptr<Queue>& queue) {
  return lagging_ || queue->blocked || !queue->waits.empty() ? extend(queue) : Mark{};
}

void Timeline::launch(Stream stream, Range range) {
  const std::shared_ptr<Queue> queue = find(stream);
  if (!queue || queue->capturing) return;
  const Mark end = mark(queue);
  if (!has_passed(end)) queue->touches.add(range, end.time, queue->finished);
}

void Timeline::finish_until(Queue& queue, std::uint64_t time) {
  for (const Mark& awaited : queue.after(time)) awaited.queue->finish_until(awaited.time);
  queue.finish_until(time);
  run_on();
}

// Unless the device lags, each queue runs until something blocked holds it up.
void Timeline::run_on() {
  const auto is_held = [](const Queue::Wait& wait) { return std::ranges::any_of(wait.after, is_blocked); };
  for (const std::shared_ptr<Queue>& queue : unfinished_) {
    if (lagging_ || queue->blocked) continue;
    const auto held = std::ranges::find_if(queue->waits, is_held);
    queue->finish_until(held == queue->waits.end() ? now_ : held->time - 1);
  }
  std::erase_if(unfinished_, [](const auto& queue) { return queue->finished == queue->end; });
}

void Timeline::finish(Stream stream) {
  if (const std::shared_ptr<Queue> queue = find(stream)) finish_until(*queue, now_);
}

void Timeline::finish_all() {
  for (const std::shared_ptr<Queue>& queue : unfinished_) queue->finish_until(now_);
  unfinished_.clear();
}

void Timeline::set_blocked(Stream stream, bool blocked) {
  const std::shared_ptr<Queue> queue = find(stream);
  if (!queue) return;
  queue->blocked = blocked;
  run_on();
}

bool Timeline::is_busy(Range range, const Queue* next) const {
  return std::ranges::any_of(unfinished_, [&](const std::shared_ptr<Queue>& queue) {
    const std::uint64_t harmless = std::max(queue->finished, next != nullptr ? next->follows_until(*queue) : 0);
    return harmless < queue->end && queue->touches.any_after(range, harmless);
  });
}

void Timeline::set_capturing(Stream stream, bool capturing) {
  const std::shared_ptr<Queue> queue = find(stream);
  if (!queue) return;
  if (queue->capturing == capturing) {
    return violations_.add(capturing ? "the stream is being captured already" : "the stream is not being captured",
                           std::bit_cast<Address>(stream));
  }
  queue->capturing = capturing;
  captures_ = capturing ? captures_ + 1 : captures_ - 1;
}

Device::Fence Timeline::create_fence() {
  const Device::Fence fence{++last_fence_};
  fences_.try_emplace(fence);
  return fence;
}

DeviceStatus Timeline::refuse_dead(Device::Fence fence) {
  return violations_.refuse("no such fence", static_cast<Address>(fence));
}

DeviceStatus Timeline::destroy_fence(Device::Fence fence) {
  return fences_.erase(fence) == 0 ? refuse_dead(fence) : DeviceStatus{};
}

DeviceStatus Timeline::record_fence(Device::Fence fence, Stream stream, std::uint64_t stream_id) {
  const auto entry = fences_.find(fence);
  if (entry == fences_.end()) return refuse_dead(fence);
  const std::shared_ptr<Queue> queue = find(stream, stream_id);
  if (!queue) return kDeadStream;
  if (queue->capturing) return kCapturing;
  entry->second = mark(queue);
  return {};
}

DeviceStatus Timeline::query_fence(Device::Fence fence) {
  const auto entry = fences_.find(fence);
  if (entry == fences_.end()) return refuse_dead(fence);
  return has_passed(entry->second) ? DeviceStatus{} : kNotReady;
}

DeviceStatus Timeline::wait_fence(Device::Fence fence, bool timed) {
  const auto entry = fences_.find(fence);
  if (entry == fences_.end()) return refuse_dead(fence);
  const Mark& awaited = entry->second;
  if (has_passed(awaited)) return {};
  if (timed && (is_blocked(awaited) || std::ranges::any_of(awaited.queue->after(awaited.time), is_blocked))) {
    return kNotReady;
  }
  finish_until(*awaited.queue, awaited.time);
  return {};
}

DeviceStatus Timeline::stream_wait_fence(Stream stream, Device::Fence fence) {
  const auto entry = fences_.find(fence);
  return entry == fences_.end() ? refuse_dead(fence) : add_wait(stream, entry->second);
}

void Timeline::wait_for_stream(Stream stream, Stream other) {
  if (const std::shared_ptr<Queue> queue = find(other)) static_cast<void>(add_wait(stream, mark(queue)));
}

DeviceStatus Timeline::add_wait(Stream stream, const Mark& awaited) {
  const std::shared_ptr<Queue> queue = find(stream);
  if (!queue) return kDeadStream;
  if (queue->capturing) {
    violations_.add("the stream that is to wait is being captured", std::bit_cast<Address>(stream));
    return kCapturing;
  }
  if (has_passed(awaited)) return {};
  if (awaited.queue->capturing) violations_.add("the fence's stream is being captured");
  if (awaited.queue != queue) queue->add_wait(extend(queue).time, awaited);
  return {};
}

}  // namespace warmalloc::internal::simulator
