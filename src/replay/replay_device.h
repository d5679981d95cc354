// The device and streams that a replay runs on, and the work that it pretends to queue on them.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "warmalloc/replay.h"
#include "warmalloc/simulated_device.h"

namespace warmalloc::internal {

// Methods throw Error(device_failure) when they find memory handled unsafely.
class ReplayDevice {
 public:
  ReplayDevice(const Trace& trace, const ReplaySettings& settings);
  ReplayDevice(const ReplayDevice&) = delete;
  ReplayDevice& operator=(const ReplayDevice&) = delete;
  ~ReplayDevice();

  const std::shared_ptr<Device>& device() const { return device_; }
  const std::vector<Stream>& streams() const { return streams_; }

  bool lagging() const { return lag_ != 0; }
  // While lagging, call it for each event on a block: after an allocation, before a use or a free.
  void queue_work(const TraceEvent& event, const void* block);

  void require_no_violations() const;

 private:
  void catch_up();

  std::shared_ptr<Device> device_;
  SimulatedDevice* simulator_ = nullptr;
  std::vector<Stream> streams_{nullptr};
  std::vector<std::shared_ptr<void>> cuda_streams_;

  std::size_t lag_;
  std::size_t since_catching_up_ = 0;
  std::vector<Device::Fence> milestones_;              // By stream.
  std::vector<absl::InlinedVector<Stream, 2>> users_;  // By slot.
};

}  // namespace warmalloc::internal
