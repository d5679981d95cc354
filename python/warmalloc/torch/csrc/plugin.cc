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
#include "checkpoint.h"
#include "ipc.h"
#include "layout.h"
#include "versions.h"

namespace warmalloc::pytorch {
namespace {

using c10::DeviceIndex;
using c10::MempoolId_t;

class Plugin final : public NewestInterface {
 public:
  std::string name() override { return "warmalloc"; }
  void init(int device_count) override { backend->initialize(device_count); }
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
    backend->record_stream(data.get(), user);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { native().copy_data(to, from, bytes); }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    const Block block = backend->blocks().at(pointer);
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    SegmentPool::Segment base{address, block.size};
    if (const SegmentPool* const pool = as_segments(block.pool)) {
      base = pool->segment_of(pointer);
    } else {
      for (const ChunkInfo& chunk : gpu(block.device).allocator().chunks()) {
        if (address - chunk.address < chunk.size) base = {chunk.address, chunk.size};
      }
    }
    if (size != nullptr) *size = base.size;
    return reinterpret_cast<void*>(base.address);
  }

  // The cache

  void emptyCache(MempoolId_t pool) override {
    const Context context = history().gather(caching::RecordContext::ALL);
    for (DeviceState& state : backend->devices()) {
      state.routes.close_abandoned_captures();
      state.statistics.refresh();
      state.pools.release_closed(pool);
      if (pool == kNoPool && state.gpu.is_active()) state.gpu.allocator().empty_cache();
      state.segment_log.catch_up(context);
    }
  }

  // cuDNN's benchmark sizes its workspace by this.
  void cacheInfo(DeviceIndex index, size_t* largest) override {
    const warmalloc::Allocator& cache = gpu(index).allocator();
    if (*largest == 0) *largest = cache.memory_info().free;
    *largest = std::max(*largest, cache.largest_free_block(c10::cuda::getCurrentCUDAStream(index).stream()));
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    const MemoryInfo info = gpu(index).quota().memory_info();
    return {info.free, info.total};
  }

  double getMemoryFraction(DeviceIndex index) override { return gpu(index).quota().fraction(); }
  void setMemoryFraction(double fraction, DeviceIndex index) override { gpu(index).set_memory_fraction(fraction); }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex /*index*/) override { return {}; }

  // Statistics

  caching::DeviceStats getDeviceStats(DeviceIndex index) override { return device(index).statistics.read(); }
  void resetAccumulatedStats(DeviceIndex index) override { device(index).statistics.reset_totals(); }
  void resetPeakStats(DeviceIndex index) override { device(index).statistics.reset_peaks(); }

  // Snapshots and history

  caching::SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) override {
    caching::SnapshotInfo result = native().snapshot(kNoPool);  // For the settings.
    for (DeviceState& state : backend->devices()) {
      state.segment_log.compare(nullptr);
      for (caching::SegmentInfo& segment : all_segments(state.gpu, state.pools)) {
        if (pool == kNoPool || segment.owner_private_pool_id == pool) result.segments.push_back(std::move(segment));
      }
      if (pool == kNoPool) history().record(History::Entry::SNAPSHOT, state.gpu.index(), {}, nullptr);
    }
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
    if (enabled && (clear || !history().enabled())) {
      for (DeviceState& state : backend->devices()) state.segment_log.start();
    }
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
    history().record(kAnnotate, pointer, backend->blocks().at(pointer), history().gather(caching::RecordContext::ALLOC),
                     metadata);
  }

  Context getContextForPointer(const void* pointer) override {
    const std::optional<Block> block = backend->blocks().find(pointer);
    return block ? block->context : nullptr;
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    history().subscribe(std::move(tracker));
  }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    backend->recovery().observe(std::move(observer));
  }

  // Private pools

  void createOrIncrefPool(DeviceIndex index, MempoolId_t pool, OwnAllocator own) override {
    if (!device(index).pools.retain(pool, Pools::Owner::mem_pool, own)->is_mapped()) backend->announce_mem_pool(pool);
  }
  void releasePool(DeviceIndex index, MempoolId_t pool) override { device(index).pools.release(pool); }
  int getPoolUseCount(DeviceIndex index, MempoolId_t pool) override { return device(index).pools.references(pool); }
  void setUseOnOOM(DeviceIndex index, MempoolId_t pool, bool use) override { device(index).pools.set_lends(pool, use); }
  void setNoSplit(DeviceIndex index, MempoolId_t pool) override {
    if (SegmentPool* const segments = as_segments(device(index).pools.get(pool))) segments->stop_splitting();
  }

  void beginAllocateToPool(DeviceIndex index, MempoolId_t pool, Routes::Filter filter) override {
    device(index).routes.open(device(index).pools.retain(pool, backend->owner_of(pool)), filter);
  }
  void endAllocateToPool(DeviceIndex index, MempoolId_t pool) override { device(index).routes.close(pool); }
  void markCaptureBegin(DeviceIndex index) override { device(index).routes.begin_marked_capture(); }
  void markCaptureEnd(DeviceIndex index) override { device(index).routes.end_marked_capture(); }

  c10::DataPtr allocateWithAddress(size_t bytes, void* address) override {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    const DeviceIndex index = stream.device_index();
    if (bytes == 0) return owning(nullptr, index);
    Block block = backend->describe(bytes, device(index), gpu(index).introduce(stream));
    TORCH_CHECK(block.pool != nullptr, "warmalloc can place a block at a given address only in a private pool. ",
                "Make the request under torch.cuda.use_mem_pool.");
    const size_t alignment = gpu(index).allocator().options().alignment;
    TORCH_CHECK(reinterpret_cast<std::uintptr_t>(address) % alignment == 0, address, " is not aligned to ", alignment,
                " bytes.");
    block.pool->allocate_at(address, block);
    backend->adopt(address, std::move(block));
    return owning(address, index);
  }

  bool checkPoolLiveAllocations(DeviceIndex index, MempoolId_t pool, const std::unordered_set<void*>& live) override {
    return Checkpoint(device(index).pools.get(pool)).holds(live);
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex index, MempoolId_t pool) override {
    return std::make_shared<Checkpoint>(device(index).pools.get(pool));
  }

  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex /*index*/,
                                                  std::shared_ptr<caching::AllocatorState> state) override {
    const auto* checkpoint = dynamic_cast<const Checkpoint*>(state.get());
    TORCH_CHECK(checkpoint != nullptr, "This checkpoint was not made by warmalloc.");
    return checkpoint->restore();
  }

  // Other devices and processes

  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    native().enablePeerAccess(user, owner);
    gpu(owner).allocator().enable_peer_access(user);
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes, cudaStream_t stream,
                          bool peers_enabled) override {
    if (peers_enabled || to_device == from_device) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  caching::ShareableHandle shareIpcHandle(void* pointer) override {
    return send(pointer, backend->blocks().find(pointer));
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (!is_ours(handle)) return native().getIpcDevPtr(std::move(handle));
    return receive(gpu(c10::cuda::current_device()).allocator(), handle);
  }

 private:
  static caching::CUDAAllocator& native() { return backend->native(); }
  static History& history() { return backend->history(); }
  static DeviceState& device(DeviceIndex index) { return backend->device(index); }
  static Gpu& gpu(DeviceIndex index) { return device(index).gpu; }
};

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

// `collect` runs before a request fails, on the thread that made it. Null means nothing does.
extern "C" [[gnu::visibility("default")]] void warmalloc_torch_set_garbage_collector(void (*collect)()) noexcept {
  warmalloc::pytorch::garbage_collector = collect;
}

extern "C" [[gnu::visibility("default")]] void warmalloc_torch_set_place_finder(
    warmalloc::pytorch::PlaceFinder find) noexcept {
  warmalloc::pytorch::place_finder = find;
}
