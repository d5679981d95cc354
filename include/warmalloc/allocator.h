/// @file
/// The caching allocator of one device.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "warmalloc/device.h"
#include "warmalloc/errors.h"
#include "warmalloc/explanation.h"
#include "warmalloc/export.h"
#include "warmalloc/observer.h"
#include "warmalloc/options.h"
#include "warmalloc/pools.h"
#include "warmalloc/sharing.h"
#include "warmalloc/sleep.h"
#include "warmalloc/stats.h"
#include "warmalloc/types.h"

namespace warmalloc {

namespace internal {
struct Instance;
}

/// All that can be said about a block that is wanted.
struct BlockRequest {
  std::size_t bytes = 0;       ///< Zero gives null.
  Stream stream = nullptr;     ///< The stream that the block will belong to.
  PoolId pool = PoolId::none;  ///< The pool to take it from. `none` leaves that to the open captures and routes.
  /// The block will seldom be touched, so under FLAGS_warmalloc_memory_scaling it takes device memory only as far as
  /// the job's peak leaves room. It means nothing without that flag, or in a pool.
  bool is_cold = false;
  /// The block must lie in a plain chunk, which CUDA IPC accepts, even where the strategy or the pool maps its memory.
  /// Such chunks are sized as those of PoolKind::chunks. They are not planned, and cannot sleep or overflow.
  bool in_chunk = false;
};

/// A live block that would lie better elsewhere. See Allocator::misplaced.
struct MisplacedBlock {
  void* pointer = nullptr;  ///< The block.
  bool is_cold = false;     ///< What the request for its copy has to say.
};

/// Caches the memory of one device. Every method is thread-safe, and instances share no state.
///
/// A block belongs to the stream that it was allocated on. Once freed, it is reused on that stream at once, and
/// elsewhere only after the work queued before the free. A stream must stay alive until the blocks that were
/// allocated or recorded on it are freed, or until it has been passed to retire_stream.
class WARMALLOC_API Allocator {
 public:
  /// Gets a last chance before a request fails, and returns true to have it tried again. It runs without the lock, so
  /// it may free and allocate. To keep eviction cheap, the error's text is only its first line; explain gives the rest.
  using OutOfMemoryCallback = std::function<bool(const OutOfMemory&)>;
  /// Tells what a framework knows of its blocks. It runs without the lock, at the start of explain.
  using NotesCallback = std::function<FrameworkNotes()>;
  /// Says whether a stream takes part in a capture or a route. It runs with the lock, so it must not call the
  /// allocator.
  using StreamFilter = std::function<bool(Stream)>;
  /// Is told of each event, on the thread that causes it. It runs with the lock, so it must not call the allocator,
  /// and it must not throw.
  using Observer = std::function<void(const MemoryEvent&)>;

  /// Throws Error for options that are invalid or that the device cannot honour, and OutOfMemory if the initial
  /// reserve cannot be met.
  explicit Allocator(std::shared_ptr<Device> device, const Options& options = {});
  /// Waits for the streams' work, then returns all memory, that of live blocks too.
  ~Allocator();

  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;

  /// @name Blocks
  /// @{

  /// Returns a block for use on `stream`, or null for zero bytes. Throws Error, or OutOfMemory with a full report.
  [[nodiscard]] void* allocate(std::size_t bytes, Stream stream = nullptr);
  /// The general form of allocate. The text of its OutOfMemory is only the first line, since the report takes time for
  /// every block; explain gives the rest.
  [[nodiscard]] void* allocate(const BlockRequest& request);
  /// The same, with a remedy of the caller's own, such as a garbage collector. `rescue` runs without the lock once all
  /// else has failed, and returns true to have the request tried again. A request that it saves counts as no error.
  [[nodiscard]] void* allocate(const BlockRequest& request, const std::function<bool()>& rescue);
  /// Gives null where allocate would throw.
  [[nodiscard]] void* try_allocate(std::size_t bytes, Stream stream = nullptr) noexcept;
  /// Frees a block. It never waits for a stream, though the cudaFree of FLAGS_free_idle_chunk may. Null is ignored.
  /// For anything else that is not a live block, it logs an error and returns false.
  bool deallocate(void* pointer) noexcept;
  /// Whether `pointer` is the start of a live block.
  bool owns(const void* pointer) const noexcept;

  /// @}
  /// @name Streams
  /// @{

  /// Says that `stream` uses the block too, so that its reuse also waits for that stream's work up to the free.
  /// Null is ignored. Throws Error(invalid_pointer) for anything else that is not a live block.
  void record_stream(void* pointer, Stream stream);
  /// As record_stream, and promises that `stream` is ordered after all use on the block's own stream, as cudaFreeAsync
  /// demands. The block's own stream may then be destroyed before the block is freed.
  void hand_over(void* pointer, Stream stream);
  /// Promises that the stream lives until it is retired, which makes its cache hits and frees free of CUDA calls.
  /// A capture on it that begin_capture was not told of then goes unnoticed. cudaStreamPerThread is ignored.
  void declare_permanent_stream(Stream stream);
  /// Call it before destroying a stream that was declared permanent, or whose blocks are still live. It never waits.
  void retire_stream(Stream stream);

  /// @}
  /// @name How much memory is held
  /// @{

  /// Ends warmup with `false`, and re-enters it with `true`; an allocator starts in warmup. Ending it tells the
  /// strategy that the job's steps now repeat: `auto_growth_v2` returns its idle chunks and begins to split, and
  /// `planned` plans the step at once. If it is never called, `planned` ends warmup when the step has repeated.
  void set_warmup(bool on);
  /// Says that a step of the job has ended. It is optional: without marks, the planner and the reports infer the steps
  /// from the requests. The planner takes a marked step only if it repeats, so a wrong mark does no harm.
  void mark_step();
  /// Returns idle memory to the driver, until `keep_bytes` or the reserve is left. It waits for the streams that
  /// still use that memory. While a capture is open it does nothing.
  void empty_cache(std::size_t keep_bytes = 0);
  /// Takes `bytes` from the driver now, and keeps at least that much reserved; 0 drops the claim. Throws OutOfMemory
  /// if it cannot be met, and then holds no more than before.
  void reserve(std::size_t bytes);
  /// Sets a limit beside that of the options; the smaller binds. 0 lifts it. Memory already held stays.
  void set_limit(std::size_t bytes);
  /// Sets the callback, or removes it. For one request it is called again only as long as it frees something.
  void set_out_of_memory_callback(OutOfMemoryCallback callback);
  /// Lets device `peer` read and write all blocks, present and future.
  void enable_peer_access(int peer);

  /// @}
  /// @name Overflow to the host
  /// Without FLAGS_warmalloc_memory_scaling these do nothing. See also BlockRequest::is_cold.
  /// @{

  /// Says that a live block is cold, though its request did not. It stays where it is. Throws Error(invalid_pointer).
  void mark_cold(const void* pointer);
  /// The allocator never moves a live block, but its owner may copy it into a new one. This tells for which of
  /// `pointers` that pays: cold blocks that crowd the job's peak off the device, and blocks on the host that the device
  /// has room for. It never names a block that is shared, in a pool or of another tag than this thread's, nor any while
  /// a graph might hold its address. Pointers that are not live blocks are passed over.
  std::vector<MisplacedBlock> misplaced(const std::vector<void*>& pointers);

  /// @}
  /// @name Private pools and CUDA graphs
  /// Each of these throws Error(invalid_argument) for a pool that does not exist or is in the wrong state.
  /// @{

  /// Makes an empty pool. A request gets there by naming it, or through a capture or a route.
  [[nodiscard]] PoolId create_pool(const PoolOptions& options);
  /// The same, with the other options at their defaults.
  [[nodiscard]] PoolId create_pool(PoolKind kind = PoolKind::chunks) { return create_pool(PoolOptions{kind}); }
  /// Call it before cudaStreamBeginCapture. A CUDA graph needs addresses that nothing else will use, so until
  /// end_capture, requests on `stream` come from `pool`, and nothing is released, moved, queried or waited for. It
  /// returns once no other thread is in such a call. Graphs that never run at the same time may share a pool.
  ///
  /// Before the first of the open captures begins, the idle memory of released pools goes back to the driver, which
  /// waits for the device. While another graph lives, that is put off until the device is getting short.
  void begin_capture(PoolId pool, Stream stream);
  /// The same for a capture that forks to other streams.
  void begin_capture(PoolId pool, StreamFilter filter);
  /// The same for a CUDA capture that has begun already. It releases nothing, since a wait would break that capture.
  void join_capture(PoolId pool, StreamFilter filter);
  /// Call it after cudaStreamEndCapture.
  void end_capture(PoolId pool);
  /// Sends the requests on those streams to `pool` as a capture does, but without holding anything up. The route opened
  /// last wins, and a pool may have several.
  void begin_routing(PoolId pool, StreamFilter filter);
  /// Closes the pool's latest route.
  void end_routing(PoolId pool);
  /// Call it once the pool's graphs have finished for good. It ends an open capture. The memory goes back to the
  /// driver at the next empty_cache, trim_pool, shortage or begin_capture after its blocks are freed.
  void release_pool(PoolId pool);
  /// Returns the idle memory of a pool, which may have been released, to the driver now. It waits for the device, and
  /// no graph may still use that memory. A pool of chunks does the same by itself before a request fails, unless it has
  /// a source or has been used during a capture.
  void trim_pool(PoolId pool);
  /// Makes a live block of addresses that are free in `pool` on `stream`, to restore what a graph expects there. It
  /// waits if a freed block there is still used by another stream. Throws Error(invalid_argument) if they are not free.
  [[nodiscard]] void* allocate_at(PoolId pool, void* address, std::size_t bytes, Stream stream = nullptr);

  /// @}
  /// @name Sleep
  /// @{

  /// Until end_tag, this thread's requests get the tag, by which they can sleep and wake apart from the rest. Tags
  /// nest, and the innermost counts. Without `keep_contents` a sleep leaves the blocks' contents undefined.
  void begin_tag(const std::string& name, bool keep_contents = true);
  /// Ends this thread's innermost tag.
  void end_tag();
  /// Waits for the device, copies the contents of the tags' blocks to pinned host memory, and returns their memory to
  /// the driver. Every address stays. Sleeping blocks may be freed but not touched, and a request under a sleeping tag
  /// throws Error(asleep). Throws OutOfMemory, or Error for an unknown tag or an open capture, and then changes
  /// nothing.
  SleepReport sleep(const std::vector<std::string>& tags = {kAllTags}, HostMemory host_memory = HostMemory::release);
  /// Undoes sleep, and fails as that does. Untagged memory wakes with any tag. If there is no room, the out-of-memory
  /// callback is asked first, and must neither sleep nor wake.
  void wake(const std::vector<std::string>& tags = {kAllTags});

  /// @}
  /// @name Other processes
  /// @{

  /// Lets other processes of the same user open a live block, with no copy. Finish writing it before they read. While
  /// one has it open, its memory is not reused, moved, released or put to sleep, even if it is freed here; nor does it
  /// sleep while any handle waits to be opened. A handle works any number of times, while the block is live or open.
  /// Throws Error: invalid_pointer, asleep, or unsupported for host memory and under `cuda_malloc_async`.
  [[nodiscard]] SharedHandle share(const void* pointer);
  /// Maps the block for this device. It stays on its owner's books, and outlasts its owner. Throws Error: asleep, or
  /// invalid_argument if the block has been freed, its owner is gone or the bytes are no handle.
  [[nodiscard]] SharedBlock open_shared(const SharedHandle& handle);
  /// Call it once for each open_shared. The block is unmapped after the work that this device has now, which the call
  /// waits a millisecond for at most. In a capture, all that is put off until the end.
  /// Null is ignored. For anything else that is not open, it logs an error and returns false.
  bool close_shared(void* pointer) noexcept;

  /// @}
  /// @name Watching
  /// None of these changes where blocks go or how much memory is held.
  /// @{

  /// The counters and peaks, in constant time.
  Stats stats() const;
  /// Sets each peak of stats to the present value.
  void reset_peak_stats();
  /// The device as this allocator's user sees it, under the limit and the headroom. It asks the driver.
  MemoryInfo memory_info() const;
  /// The largest request that the cache could serve on `stream` without the driver.
  std::size_t largest_free_block(Stream stream = nullptr) const;
  /// All memory with its blocks, in ascending order of address. The unused part of a reserve has no address, and is not
  /// listed; nor is what sleeps.
  std::vector<ChunkInfo> chunks() const;
  /// The plans that `planned` is following.
  std::vector<PlanInfo> plans() const;
  /// Where the card's memory is, and what to try. It takes time for every block.
  Explanation explain() const;
  /// The same, and why that request did not fit, as things stand now.
  Explanation explain(const OutOfMemory& refusal) const;
  /// Lets a framework add what it knows to explain. The text of OutOfMemory goes without, since a request may be made
  /// under the framework's own locks.
  void set_notes_callback(NotesCallback callback);
  /// Tells `observer` of the memory that is held now, and then of every event for the allocator's life. Blocks that are
  /// live already are not announced. Each request and free then takes some tens of nanoseconds longer.
  void add_observer(Observer observer);
  /// For tests: walks all the allocator's records, and throws Error if they disagree.
  void check_invariants() const;
  /// What the allocator was made with.
  const Options& options() const noexcept;
  /// The device that it was made with.
  Device& device() const noexcept;

  /// @}

 private:
  friend struct internal::Instance;
  std::unique_ptr<internal::Instance> instance_;
};

}  // namespace warmalloc
