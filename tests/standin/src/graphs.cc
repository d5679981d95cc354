// Graph capture. A graph is the list of copies, fills and host functions that were captured.
#include "machine.h"

namespace nullgpu {
namespace {

const void* this_thread() { return &capture_mode; }

}  // namespace

CUresult Machine::invalidate(Handle capture, CUresult error) {
  captures_.at(capture).invalidated = true;
  return error;
}

CUresult Machine::forbid_during_capture() {
  CUresult result = CUDA_SUCCESS;
  if (capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return result;
  for (auto& [id, capture] : captures_) {
    const bool own = capture.thread == this_thread() && capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    const bool global = capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (own || global) result = invalidate(id, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  return result;
}

// The capture, if any, that makes the device's legacy stream unusable.
Machine::Capture* Machine::blocking_capture(int device) {
  for (auto& [id, capture] : captures_) {
    for (const std::shared_ptr<Queue>& queue : capture.queues) {
      if (queue->blocking && queue->device == device) return &capture;
    }
  }
  return nullptr;
}

CUresult Machine::begin_capture(CUstream stream, int mode) {
  const std::shared_ptr<Queue> queue = find_queue(stream);
  if (!queue) return CUDA_ERROR_INVALID_HANDLE;
  if (queue->legacy) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (queue->capture) return CUDA_ERROR_ILLEGAL_STATE;
  queue->capture = new_handle();
  captures_[queue->capture] = {{queue}, mode, this_thread(), {}};
  return CUDA_SUCCESS;
}

CUresult Machine::end_capture(CUstream stream, CUgraph* graph) {
  if (graph) *graph = nullptr;
  const std::shared_ptr<Queue> queue = find_queue(stream);
  if (!queue || !queue->capture || captures_.at(queue->capture).queues.front() != queue) {
    return CUDA_ERROR_ILLEGAL_STATE;
  }
  Capture capture = std::move(captures_.extract(queue->capture).mapped());
  for (const std::shared_ptr<Queue>& member : capture.queues) member->capture = 0;
  if (capture.invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (!graph) return CUDA_SUCCESS;
  *graph = new_handle_as<CUgraph>();
  graphs_[Handle(*graph)] = std::move(capture.graph);
  return CUDA_SUCCESS;
}

CUresult Machine::capture_status(CUstream stream, CUstreamCaptureStatus* status, unsigned long long* id) {
  const std::shared_ptr<Queue> queue = find_queue(stream);
  if (!queue) return CUDA_ERROR_INVALID_HANDLE;
  if (!status) return CUDA_ERROR_INVALID_VALUE;
  if (queue->legacy && blocking_capture(queue->device)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (!queue->capture) return CUDA_SUCCESS;
  if (id) *id = queue->capture;
  const bool invalidated = captures_.at(queue->capture).invalidated;
  *status = invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return CUDA_SUCCESS;
}

// A graph that was built by hand, through stubs, is empty.
CUresult Machine::instantiate_graph(CUgraphExec* executable, CUgraph graph) {
  if (!executable) return CUDA_ERROR_INVALID_VALUE;
  *executable = new_handle_as<CUgraphExec>();
  if (const auto found = graphs_.find(Handle(graph)); found != graphs_.end()) {
    graphs_[Handle(*executable)] = found->second;
  }
  return CUDA_SUCCESS;
}

CUresult Machine::launch_graph(CUgraphExec executable, CUstream stream) {
  const auto found = graphs_.find(Handle(executable));
  if (found == graphs_.end()) return CUDA_SUCCESS;
  const CUresult result = submit(stream, [all = found->second.work] {
    for (const Work& work : all) work();
  });
  if (result) return result;
  for (const Touch& touch : found->second.touches) {
    note_access(find_queue(stream), touch.address, touch.size, touch.writes);
  }
  return result;
}

CUresult Machine::destroy_graph(Handle graph) {
  graphs_.erase(graph);
  return CUDA_SUCCESS;
}

}  // namespace nullgpu
