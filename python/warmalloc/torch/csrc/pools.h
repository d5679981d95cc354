// One device's private pools: those of CUDA graphs, and torch.cuda.MemPool.
//
// PyTorch's native allocator cuts a pool's segments into blocks, because torch.compile saves and restores that layout
// and a MemPool may tune it. The segments come from warmalloc, each as a private pool of its own, so that quotas and
// statistics cover them and they never move. Only a MemPool with an allocator of its own gets them elsewhere.
#pragma once

#include <c10/util/ScopeExit.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <warmalloc/allocator.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "blocks.h"
#include "gpu.h"
#include "versions.h"

namespace warmalloc::pytorch {

// Keeps the native allocator from reporting a block to the profiler a second time, with its own totals.
inline c10::DebugInfoGuard hide_profiler() {
  return c10::DebugInfoGuard(std::make_shared<c10::ThreadLocalDebugInfo>());
}

inline auto this_thread_only() {
  return [owner = std::this_thread::get_id()](void* /*stream*/) { return std::this_thread::get_id() == owner; };
}

class Pools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  Pools(Gpu& gpu, caching::CUDAAllocator& native, caching::CUDAAllocator& segment_source)
      : gpu_(gpu), native_(native), segment_source_(as_segment_source(segment_source)) {}

  // Lifetimes. The native allocator counts the references.

  void retain(c10::MempoolId_t pool, SegmentSource source) {
    // Expandable segments would come straight from the driver.
    if (c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments()) {
      c10::CachingAllocator::setAllocatorSettings("expandable_segments:False");
    }
    const std::lock_guard lock(mutex_);
    if (source == nullptr && !use_count(pool)) source = segment_source_;
    native_.createOrIncrefPool(gpu_.index(), pool, source);
  }

  void release(c10::MempoolId_t pool) {
    const std::lock_guard lock(mutex_);
    const bool is_last = use_count(pool) == 1;
    native_.releasePool(gpu_.index(), pool);
    if (!is_last) return;
    lenders_.erase(pool);
    for (const PoolId capture : past_captures_[pool]) gpu_.allocator().release_pool(capture);
    past_captures_.erase(pool);
  }

  void set_lends_on_oom(c10::MempoolId_t pool, bool lends) {
    const std::lock_guard lock(mutex_);
    lends ? void(lenders_.insert(pool)) : void(lenders_.erase(pool));
  }

  // Routes and captures. PyTorch opens a route before cudaStreamBeginCapture, and closes it after
  // cudaStreamEndCapture, so a capture that warmalloc holds open for as long brackets the real one.

  void open_route(c10::MempoolId_t pool, const Filter& filter) {
    retain(pool, nullptr);
    {
      const auto drop_extra_reference = c10::make_scope_exit([&] { native_.releasePool(gpu_.index(), pool); });
      native_.beginAllocateToPool(gpu_.index(), pool, filter);
    }
    Route route{pool, filter, c10::cuda::getCurrentCUDAStream(gpu_.index())};
    route.is_graph = !filter(route.stream);  // A graph's filter matches nothing until its capture has begun.
    if (route.is_graph || (!is_capturing() && is_being_captured(route.stream))) {
      route.capture = open_capture([filter](Stream stream) { return filter(static_cast<cudaStream_t>(stream)); });
    }
    const std::lock_guard lock(mutex_);
    routes_.push_back(std::move(route));
    has_routes_ = true;
  }

  void close_route(c10::MempoolId_t pool) {
    native_.endAllocateToPool(gpu_.index(), pool);
    const std::lock_guard lock(mutex_);
    auto route = std::find_if(routes_.rbegin(), routes_.rend(), [&](const Route& candidate) {
      return candidate.pool == pool && candidate.thread == std::this_thread::get_id();
    });
    if (route == routes_.rend()) route = std::ranges::find(routes_.rbegin(), routes_.rend(), pool, &Route::pool);
    if (route == routes_.rend()) return;
    close_capture(*route);
    routes_.erase(std::next(route).base());
    has_routes_ = !routes_.empty();
  }

  void begin_marked_capture() {
    const PoolId capture = open_capture([](Stream /*stream*/) { return false; });
    const std::lock_guard lock(mutex_);
    marked_captures_.push_back(capture);
  }

  void end_marked_capture() {
    const std::lock_guard lock(mutex_);
    if (marked_captures_.empty()) return;
    gpu_.allocator().release_pool(marked_captures_.back());
    marked_captures_.pop_back();
    --open_captures_;
  }

  bool is_capturing() const { return open_captures_ > 0; }

  // The pool that a request on `stream` goes to, or kNoPool.
  c10::MempoolId_t route(cudaStream_t stream) {
    if (!has_routes_.load(std::memory_order_acquire)) return kNoPool;
    close_abandoned_captures();
    const std::lock_guard lock(mutex_);
    const auto found =
        std::find_if(routes_.rbegin(), routes_.rend(), [&](const Route& it) { return it.filter(stream); });
    return found == routes_.rend() ? kNoPool : found->pool;
  }

  // Older releases never close the route of a capture that failed, which would freeze the cache for good.
  void close_abandoned_captures() {
    if (kMarksCaptures) return;
    const std::lock_guard lock(mutex_);
    for (Route& route : routes_) {
      if (!route.is_graph || route.capture == PoolId::none) continue;
      if (route.thread != std::this_thread::get_id() || !is_permanent(route.stream)) continue;
      if (!is_being_captured(route.stream)) close_capture(route);
    }
  }

  // Blocks

  // Runs `ask_native`, which takes a block from a pool. Throws OutOfMemory if warmalloc had no segment to give.
  template <class Ask>
  void* allocate(Ask ask_native, bool may_grow = true) {
    Request request{this, may_grow};
    const auto restore = c10::make_scope_exit([outer = std::exchange(request_, &request)] { request_ = outer; });
    const auto hidden = hide_profiler();
    try {
      return ask_native();
    } catch (const c10::OutOfMemoryError&) {
      if (request.failure) throw OutOfMemory(*request.failure);
      throw;
    }
  }

  // A cached block of a pool made with use_on_oom, and that pool. The block is null if there is none.
  std::pair<void*, c10::MempoolId_t> borrow(std::size_t bytes, cudaStream_t stream) {
    std::unique_lock lock(mutex_);
    std::set<c10::MempoolId_t> lenders = lenders_;
    for (const Route& route : routes_) lenders.erase(route.pool);
    lock.unlock();
    for (const c10::MempoolId_t& pool : lenders) {
      native_.beginAllocateToPool(gpu_.index(), pool, this_thread_only());
      const auto close = c10::make_scope_exit([&] {
        native_.endAllocateToPool(gpu_.index(), pool);
        native_.releasePool(gpu_.index(), pool);
      });
      try {
        return {allocate([&] { return native_.raw_alloc_with_stream(bytes, stream); }, false), pool};
      } catch (const c10::OutOfMemoryError&) {
        continue;
      }
    }
    return {nullptr, kNoPool};
  }

  // Segments. The native allocator asks for them while it holds its lock, and takes null for out of memory.

  static void* allocate_segment(std::size_t bytes) {
    TORCH_CHECK(request_ != nullptr, "warmalloc: a pool asked for memory outside any request");
    if (!request_->may_grow) return nullptr;
    try {
      return request_->pools->take_segment(bytes);
    } catch (const OutOfMemory& failure) {
      request_->failure = failure;
      return nullptr;
    }
  }

  // False if the segment is not of this device.
  bool free_segment(void* segment) {
    const std::lock_guard lock(segments_mutex_);
    if (segments_.erase(segment) == 0) return false;
    gpu_.synchronize();  // The native allocator counts on the wait in cudaFree, but the segment may be made of pages.
    return gpu_.allocator().deallocate(segment);
  }

  bool is_segment(const void* address) const {
    const std::lock_guard lock(segments_mutex_);
    return segments_.contains(address);
  }

  std::size_t segment_bytes() const {
    const std::lock_guard lock(segments_mutex_);
    std::size_t total = 0;
    for (const auto& [segment, bytes] : segments_) total += bytes;
    return total;
  }

 private:
  struct Route {
    c10::MempoolId_t pool;
    Filter filter;
    c10::cuda::CUDAStream stream;
    std::thread::id thread = std::this_thread::get_id();
    bool is_graph = false;
    PoolId capture = PoolId::none;  // It also serves other libraries that allocate inside the graph.
  };

  // A block that the calling thread is asking the native allocator for, which may need a segment.
  struct Request {
    Pools* pools;
    bool may_grow;
    std::optional<OutOfMemory> failure = std::nullopt;
  };

  std::optional<int> use_count(c10::MempoolId_t pool) const {
    try {
      return native_.getPoolUseCount(gpu_.index(), pool);
    } catch (const c10::Error&) {  // There is no other way to ask whether a pool exists.
      return std::nullopt;
    }
  }

  PoolId open_capture(Allocator::StreamFilter filter) {
    const PoolId capture = gpu_.allocator().create_pool();
    gpu_.allocator().begin_capture(capture, std::move(filter));
    ++open_captures_;
    return capture;
  }

  void close_capture(Route& route) {
    if (route.capture == PoolId::none) return;
    gpu_.allocator().end_capture(route.capture);
    past_captures_[route.pool].push_back(std::exchange(route.capture, PoolId::none));
    --open_captures_;
  }

  void* take_segment(std::size_t bytes) {
    Allocator& allocator = gpu_.allocator();
    const PoolId own_pool = allocator.create_pool();
    const auto release = c10::make_scope_exit([&] { allocator.release_pool(own_pool); });
    allocator.begin_routing(own_pool, this_thread_only());
    // No stream is named, since the segment may outlive it.
    void* const segment = allocator.allocate(bytes);
    const std::lock_guard lock(segments_mutex_);
    segments_.emplace(segment, bytes);
    return segment;
  }

  static inline thread_local Request* request_ = nullptr;

  Gpu& gpu_;
  caching::CUDAAllocator& native_;
  const SegmentSource segment_source_;
  std::atomic<bool> has_routes_ = false;
  std::atomic<int> open_captures_ = 0;

  std::mutex mutex_;  // Taken before the native allocator's lock. It guards the next four.
  std::vector<Route> routes_;
  std::vector<PoolId> marked_captures_;
  std::map<c10::MempoolId_t, std::vector<PoolId>> past_captures_;
  std::set<c10::MempoolId_t> lenders_;

  mutable std::mutex segments_mutex_;  // Taken after it.
  std::map<const void*, std::size_t> segments_;
};

}  // namespace warmalloc::pytorch
