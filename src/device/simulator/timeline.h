// Simulated streams, the work on them, and fences.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "device/simulator/queue.h"

namespace warmalloc::internal::simulator {

class Timeline {
 public:
  Timeline(bool lagging, Violations& violations) : lagging_(lagging), violations_(violations) {}
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  // Queues that wait for each other keep each other alive.
  ~Timeline() { finish_all(); }

  Stream create_stream();
  void destroy_stream(Stream stream);
  // Null, and a violation, if the stream was destroyed or if `id` is neither 0 nor its id.
  std::shared_ptr<Queue> find(Stream stream, std::uint64_t id = 0);

  // The present end of the queue.
  Mark mark(const std::shared_ptr<Queue>& queue);
  void launch(Stream stream, Range range);
  void wait_for_stream(Stream stream, Stream other);
  void finish(Stream stream);
  void finish_all();
  void set_blocked(Stream stream, bool blocked);
  // Whether unfinished work touches the range, not counting what the next work of `next` comes after.
  bool is_busy(Range range, const Queue* next = nullptr) const;

  void set_capturing(Stream stream, bool capturing);
  bool any_capture() const { return captures_ != 0; }

  Device::Fence create_fence();
  DeviceStatus destroy_fence(Device::Fence fence);
  DeviceStatus record_fence(Device::Fence fence, Stream stream, std::uint64_t stream_id);
  DeviceStatus query_fence(Device::Fence fence);
  DeviceStatus wait_fence(Device::Fence fence, bool timed);
  DeviceStatus stream_wait_fence(Stream stream, Device::Fence fence);
  std::size_t fences() const { return fences_.size(); }

 private:
  std::shared_ptr<Queue> new_queue();
  Mark extend(const std::shared_ptr<Queue>& queue);
  DeviceStatus add_wait(Stream stream, const Mark& awaited);
  void finish_until(Queue& queue, std::uint64_t time);
  void run_on();
  DeviceStatus refuse_dead(Device::Fence fence);

  bool lagging_;
  Violations& violations_;
  std::uint64_t now_ = 0;
  std::uint64_t last_id_ = 0;
  std::uintptr_t last_fence_ = 0;
  std::size_t captures_ = 0;
  absl::flat_hash_map<Stream, std::shared_ptr<Queue>> streams_;  // Null for a destroyed one.
  std::vector<Stream> spare_handles_;
  absl::flat_hash_map<Device::Fence, Mark> fences_;
  std::vector<std::shared_ptr<Queue>> unfinished_;
};

inline constexpr DeviceStatus kDeadStream{DeviceStatus::Code::failed, "the stream was destroyed"};
inline constexpr DeviceStatus kCapturing{DeviceStatus::Code::capturing, "the stream is being captured"};

}  // namespace warmalloc::internal::simulator
