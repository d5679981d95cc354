#include "replay/replay_device.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_format.h"
#include "device/cuda_stream.h"
#include "warmalloc/errors.h"

namespace warmalloc::internal {
namespace {

void require(DeviceStatus status) {
  if (!status.ok()) throw Error(ErrorCode::device_failure, status.message);
}

}  // namespace

ReplayDevice::ReplayDevice(const Trace& trace, const ReplaySettings& settings) : lag_(settings.lag) {
  if (settings.gpu) {
    if (lagging()) throw Error(ErrorCode::invalid_argument, "only the simulator can be told to lag");
    device_ = open_cuda_device(*settings.gpu);
    while (streams_.size() < trace.streams) {
      streams_.push_back(cuda_streams_.emplace_back(create_cuda_stream(*settings.gpu)).get());
    }
    return;
  }
  auto simulator =
      std::make_shared<SimulatedDevice>(SimulatedDevice::Config{.capacity = settings.capacity, .lagging = lagging()});
  simulator_ = simulator.get();
  device_ = std::move(simulator);
  while (streams_.size() < trace.streams) streams_.push_back(simulator_->create_stream());
  if (lagging()) users_.resize(trace.slots);
}

ReplayDevice::~ReplayDevice() {
  for (const Device::Fence fence : milestones_) static_cast<void>(device_->destroy_fence(fence));
}

void ReplayDevice::queue_work(const TraceEvent& event, const void* block) {
  if (++since_catching_up_ == lag_) catch_up();
  if (event.pool != 0) return;  // Captured work does not run.

  const Stream stream = streams_.at(event.stream);
  auto& users = users_.at(event.slot);
  if (event.kind == TraceEvent::Kind::free) {
    for (const Stream user : users) simulator_->launch(user, block, event.bytes);
    users.clear();
    return;
  }
  if (event.kind == TraceEvent::Kind::allocate) {
    const char* fault = nullptr;
    if (!simulator_->is_backed(block, event.bytes)) fault = "has no memory behind it";
    if (simulator_->is_busy_elsewhere(block, event.bytes, stream)) fault = "is still in use on another stream";
    if (fault != nullptr) {
      throw Error(ErrorCode::device_failure,
                  absl::StrFormat("the new block of %d bytes at %p %s", event.bytes, block, fault));
    }
  }
  if (std::ranges::find(users, stream) == users.end()) users.push_back(stream);
  simulator_->launch(stream, block, event.bytes);
}

// Finishes what had been queued at the previous call.
void ReplayDevice::catch_up() {
  since_catching_up_ = 0;
  for (const Device::Fence fence : milestones_) require(device_->wait_fence(fence, Device::kForever));
  while (milestones_.size() < streams_.size()) require(device_->create_fence(milestones_.emplace_back()));
  for (std::size_t index = 0; index < streams_.size(); ++index) {
    require(device_->record_fence(milestones_[index], streams_[index], 0));
  }
}

void ReplayDevice::require_no_violations() const {
  if (simulator_ == nullptr) return;
  const std::vector<std::string> violations = simulator_->violations();
  if (!violations.empty()) throw Error(ErrorCode::device_failure, "the simulator objects: " + violations.front());
}

}  // namespace warmalloc::internal
