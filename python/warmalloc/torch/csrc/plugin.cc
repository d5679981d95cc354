// PyTorch's allocator interface, served by warmalloc. This is the only file compiled, to keep the first start short.
#include <warmalloc/process.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "backend.h"
#include "versions.h"

namespace warmalloc::pytorch {
namespace {

using c10::DeviceIndex;
using c10::MempoolId_t;

Backend* backend = nullptr;  // Never destroyed: tensors are freed until the process ends.

void delete_block(void* pointer) { backend->free(pointer); }

c10::DataPtr owning(void* pointer, DeviceIndex device) {
  return {pointer, pointer, &delete_block, {c10::kCUDA, device}};
}

struct Checkpoint final : caching::AllocatorState {
  std::shared_ptr<caching::AllocatorState> layout;
  BlockTable::Map blocks;
};

class Plugin : public NewestInterface {
 public:
  std::string name() override { return "warmalloc"; }
  void init(int device_count) override;
  bool initialized() override { return backend->is_initialized(); }
  bool isEnabled() const override { return true; }

  void enable(bool caching_on) override {
    TORCH_CHECK(caching_on, "warmalloc cannot turn its cache off. To debug memory errors, run without warmalloc.");
  }

  // Blocks

  c10::DataPtr allocate(size_t bytes) override {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    const DeviceIndex index = stream.device_index();
    if (bytes == 0) return owning(nullptr, index);
    return owning(backend->allocate(bytes, index, gpu(index).introduce(stream)), index);
  }

  void* raw_alloc(size_t bytes) override { return allocate(bytes).release_context(); }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    return backend->allocate(bytes, c10::cuda::current_device(), stream);
  }
  void raw_delete(void* pointer) override { delete_block(pointer); }
  c10::DeleterFnPtr raw_deleter() const override { return &delete_block; }
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream user) override {
    backend->record_stream(data, user);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { native().copy_data(to, from, bytes); }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    const Block block = find(pointer);
    if (block.pool != kNoPool) return native().getBaseAllocation(pointer, size);
    ChunkInfo base{reinterpret_cast<std::uintptr_t>(pointer), block.size, nullptr, PoolId::none, {}};
    for (const ChunkInfo& chunk : gpu(block.device).allocator().chunks()) {
      if (reinterpret_cast<std::uintptr_t>(pointer) - chunk.address < chunk.size) base = chunk;
    }
    if (size != nullptr) *size = base.size;
    return reinterpret_cast<void*>(base.address);
  }

  // The cache

  void emptyCache(MempoolId_t pool) override {
    std::vector<size_t> segments_before;
    for (DeviceState& state : backend->devices()) segments_before.push_back(state.pools.segment_bytes());
    native().emptyCache(pool);
    for (DeviceState& state : backend->devices()) {
      if (!state.gpu.is_active()) continue;
      state.pools.close_abandoned_captures();
      const size_t before = segments_before[state.gpu.index()];
      const size_t freed = before - std::min(before, state.pools.segment_bytes());
      const size_t held = reserved(state.gpu.index());
      if (pool == kNoPool) {
        state.gpu.allocator().empty_cache();
      } else if (freed > 0) {
        state.gpu.allocator().empty_cache(held - std::min(held, freed));
      }
    }
  }

  // cuDNN's benchmark sizes its workspace by this.
  void cacheInfo(DeviceIndex index, size_t* largest) override {
    const warmalloc::Allocator& cache = gpu(index).allocator();
    if (*largest == 0) *largest = cache.memory_info().free;
    *largest = std::max(*largest, cache.largest_free_block(c10::cuda::getCurrentCUDAStream(index).stream()));
  }

  double getMemoryFraction(DeviceIndex index) override { return gpu(index).memory_fraction(); }
  void setMemoryFraction(double fraction, DeviceIndex index) override { gpu(index).set_memory_fraction(fraction); }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex /*index*/) override { return {}; }

  // Statistics

  caching::DeviceStats getDeviceStats(DeviceIndex index) override {
    DeviceState& state = backend->device(index);
    caching::DeviceStats stats = native().getDeviceStats(index);
    state.report.fill(stats, state.gpu, state.pools, backend->blocks().counters(index));
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    getDeviceStats(index);
    native().resetAccumulatedStats(index);
    backend->blocks().reset(index, &Stat::reset_accumulated);
    backend->device(index).report.reset_totals(index);
  }

  void resetPeakStats(DeviceIndex index) override {
    getDeviceStats(index);
    native().resetPeakStats(index);
    reset_peak_stats(index);
    backend->blocks().reset(index, &Stat::reset_peak);
    backend->device(index).report.reset_peaks();
  }

  // Snapshots and history

  caching::SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) override {
    caching::SnapshotInfo result = native().snapshot(pool);
    for (DeviceState& state : backend->devices()) {
      if (pool != kNoPool) break;
      for (const ChunkInfo& chunk : shared_chunks(state.gpu, state.pools)) {
        result.segments.push_back(to_segment(chunk, state.gpu.index()));
      }
      history().record(History::Entry::SNAPSHOT, nullptr, Block{state.gpu.index()}, nullptr);
    }
    std::ranges::sort(result.segments, {}, [](const auto& it) { return std::pair(it.device, it.address); });
    for (caching::SegmentInfo& segment : result.segments) {
      size_t address = segment.address;
      for (caching::BlockInfo& block : segment.blocks) {
        block.context_when_allocated = getContextForPointer(reinterpret_cast<const void*>(address));
        address += block.size;
      }
    }
    result.device_traces.assign(include_traces ? backend->devices().size() : 0, {});
    if (include_traces) history().copy_to(result);
    return result;
  }

  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t max_entries, caching::RecordContext when,
                     bool clear, const std::vector<std::string>& skipped) override {
    history().configure({enabled, gather, max_entries, when, skipped}, clear);
  }

  bool isHistoryEnabled() override { return history().enabled(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& note) override {
    history().annotate(note);
  }
  void pushCompileContext(std::string& context) override { History::compile_contexts.push_back(context); }
  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }
  void setUserMetadata(const std::string& metadata) override { History::user_metadata = metadata; }
  std::string getUserMetadata() override { return History::user_metadata; }

  void annotateMemory(const void* pointer, const std::string& metadata) override {
    history().record(kAnnotate, pointer, find(pointer), history().gather(caching::RecordContext::ALLOC), metadata);
  }

  Context getContextForPointer(const void* pointer) override {
    const std::optional<Block> block = backend->blocks().find(pointer);
    return block ? block->context : nullptr;
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    history().subscribe(std::move(tracker));
  }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    backend->observe_out_of_memory(std::move(observer));
  }

  // Private pools

  void createOrIncrefPool(DeviceIndex index, MempoolId_t pool, SegmentSource source) override {
    pools(index).retain(pool, std::move(source));
  }
  void releasePool(DeviceIndex index, MempoolId_t pool) override { pools(index).release(pool); }
  int getPoolUseCount(DeviceIndex index, MempoolId_t pool) override { return native().getPoolUseCount(index, pool); }
  void setUseOnOOM(DeviceIndex index, MempoolId_t pool, bool use) override { pools(index).set_lends_on_oom(pool, use); }
  void setNoSplit(DeviceIndex index, MempoolId_t pool) override { native().setNoSplit(index, pool); }
  void beginAllocateToPool(DeviceIndex index, MempoolId_t pool, Pools::Filter filter) override {
    pools(index).open_route(pool, filter);
  }
  void endAllocateToPool(DeviceIndex index, MempoolId_t pool) override { pools(index).close_route(pool); }

  void markCaptureBegin(DeviceIndex index) override {
    pools(index).begin_marked_capture();
    mark_capture(native(), index, true);
  }

  void markCaptureEnd(DeviceIndex index) override {
    pools(index).end_marked_capture();
    mark_capture(native(), index, false);
  }

  c10::DataPtr allocateWithAddress(size_t bytes, void* address) override {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    DeviceState& state = backend->device(stream.device_index());
    Block block = backend->describe(bytes, state, stream);
    TORCH_CHECK(block.pool != kNoPool, "warmalloc can place a block at a given address only in a private pool. ",
                "Make the request under torch.cuda.use_mem_pool.");
    void* const pointer = state.pools.allocate([&] { return allocate_at(native(), bytes, address).release_context(); });
    if (pointer != nullptr) backend->adopt(pointer, std::move(block));
    return owning(pointer, stream.device_index());
  }

  bool checkPoolLiveAllocations(DeviceIndex index, MempoolId_t pool, const std::unordered_set<void*>& live) override {
    return native().checkPoolLiveAllocations(index, pool, live);
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex index, MempoolId_t pool) override {
    auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->layout = native().getCheckpointState(index, pool);
    checkpoint->blocks = backend->blocks().in_private_pools();
    return checkpoint;
  }

  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex index,
                                                  std::shared_ptr<caching::AllocatorState> state) override {
    const auto* checkpoint = dynamic_cast<const Checkpoint*>(state.get());
    TORCH_CHECK(checkpoint != nullptr, "This checkpoint was not made by warmalloc.");
    caching::CheckpointDelta delta = [&] {
      const auto hidden = hide_profiler();
      return native().setCheckpointPoolState(index, checkpoint->layout);
    }();
    for (void* pointer : delta.ptrs_freed) backend->disown(pointer);
    for (c10::DataPtr& data : delta.dataptrs_allocd) {
      void* const pointer = data.release_context();
      backend->adopt(pointer, checkpoint->blocks.at(pointer));
      data = owning(pointer, index);
    }
    return delta;
  }

  // Other devices and processes

  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    native().enablePeerAccess(user, owner);
    gpu(owner).allocator().enable_peer_access(user);
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes, cudaStream_t stream,
                          bool peers_enabled) override {
    if (peers_enabled || to_device == from_device)
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  // CUDA exports only what came from cudaMalloc, and a pool's segments did.
  caching::ShareableHandle shareIpcHandle(void* pointer) override {
    TORCH_CHECK(find(pointer).pool != kNoPool,
                "warmalloc cannot share this CUDA tensor with another process, because it may move or reuse the "
                "memory around it. Create the tensor under `with torch.cuda.use_mem_pool(torch.cuda.MemPool()):`, "
                "or send `tensor.cpu()`.");
    return native().shareIpcHandle(pointer);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return native().getIpcDevPtr(std::move(handle)); }

 private:
  static caching::CUDAAllocator& native() { return backend->native(); }
  static History& history() { return backend->history(); }
  static Gpu& gpu(DeviceIndex index) { return backend->device(index).gpu; }
  static Pools& pools(DeviceIndex index) { return backend->device(index).pools; }

  static Block find(const void* pointer) {
    std::optional<Block> block = backend->blocks().find(pointer);
    TORCH_CHECK(block.has_value(), "invalid device pointer: ", pointer);
    return std::move(*block);
  }
};

// Where the native allocator gets a pool's segments. It wants the whole interface, and calls only these.
class SegmentAllocator final : public Plugin {
 public:
  void* raw_alloc(size_t bytes) override { return Pools::allocate_segment(bytes); }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t /*stream*/) override { return raw_alloc(bytes); }

  void raw_delete(void* segment) override {
    for (DeviceState& state : backend->devices()) {
      if (state.pools.free_segment(segment)) return;
    }
  }
};

void Plugin::init(int device_count) {
  static auto* const segments = new SegmentAllocator;
  backend->initialize(device_count, *segments);
}

void install() {
  caching::CUDAAllocator& native = *caching::get();
  backend = new Backend(native);
  auto* const plugin = new Plugin;
  caching::allocator.store(plugin);
  // torch.accelerator looks here. Only a priority as high as the native allocator's replaces it.
  c10::SetAllocator(c10::kCUDA, plugin, std::numeric_limits<std::uint8_t>::max());
}

}  // namespace
}  // namespace warmalloc::pytorch

// False if PyTorch's allocator is already in use.
extern "C" [[gnu::visibility("default")]] bool warmalloc_torch_install() noexcept {
  if (c10::cuda::CUDACachingAllocator::get()->initialized()) return false;
  warmalloc::pytorch::install();
  try {
    warmalloc::disable_nccl_graph_registration();
  } catch (const warmalloc::Error&) {  // NOLINT(bugprone-empty-catch): the first request reports bad flags.
  }
  return true;
}
