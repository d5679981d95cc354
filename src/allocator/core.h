// The allocator behind the public class: locking, stream order, recovery and statistics.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "allocator/arena_set.h"
#include "allocator/live_table.h"
#include "allocator/shared_blocks.h"
#include "allocator/spin_lock.h"
#include "allocator/streams.h"
#include "strategy/arena.h"
#include "trace/recorder.h"
#include "warmalloc/allocator.h"

namespace warmalloc::internal {

// One lock guards everything. Public methods take it. Private ones expect it held, and those marked "unlocks" let go
// of it for a while, so no pointer to an arena or a free block survives them.
class Core {
 public:
  Core(std::shared_ptr<Device> device, const Options& options);
  ~Core();
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;

  static Core& of(Allocator& allocator) { return *allocator.core_; }

  void* allocate(std::size_t bytes, Stream stream) {
    const std::lock_guard guard(lock_);
    // Zero bytes wrap around, and so take the slow path too.
    if (stream != nullptr || bytes - 1 >= fast_request_limit_) [[unlikely]] {
      return allocate_slow(bytes, stream);
    }
    Block* block = default_arena_->take(rounded(bytes));
    if (block == nullptr) [[unlikely]] {
      return allocate_slow(bytes, stream);
    }
    block->plain = plain_frees_;
    return hand_out(block, bytes);
  }

  // Returns false, silently, if `pointer` is not a live block.
  bool release(void* pointer) noexcept {
    const std::lock_guard guard(lock_);
    Block* block = live_.remove(reinterpret_cast<Address>(pointer));
    if (block == nullptr) [[unlikely]] {
      return false;
    }
    context_.allocated.subtract(block->size);
    requested_.subtract(block->requested);
    if (block->plain) [[likely]] {
      block->arena->put(block);
    } else {
      release_slow(block);
    }
    return true;
  }

  bool deallocate(void* pointer) noexcept;
  void record_stream(void* pointer, Stream stream, bool hand_over);
  bool owns(const void* pointer) noexcept;
  void declare_permanent_stream(Stream stream);
  void retire_stream(Stream stream);
  void set_warmup(bool on);
  void enable_peer_access(int peer);

  PoolId create_pool();
  void begin_capture(PoolId pool, Allocator::StreamFilter filter, std::optional<Stream> stream = std::nullopt);
  void end_capture(PoolId pool);
  void begin_routing(PoolId pool, Allocator::StreamFilter filter);
  void end_routing(PoolId pool);
  void release_pool(PoolId pool);

  void empty_cache(std::size_t keep_bytes);
  void reserve(std::size_t bytes);
  void set_limit(std::size_t bytes);
  void set_out_of_memory_callback(Allocator::OutOfMemoryCallback callback);

  Stats stats();
  void reset_peak_stats();
  MemoryInfo memory_info();
  std::size_t largest_free_block(Stream stream);
  std::vector<ChunkInfo> chunks();
  std::vector<PlanInfo> plans();
  const Options& options() const { return context_.options; }
  Device& device() const { return *device_; }

  void flush_trace() noexcept;
  // From now on no driver call is made: frees only keep the books, and requests fail.
  void abandon_device() noexcept;
  void before_fork() noexcept { lock_.lock(); }
  void after_fork_in_parent() noexcept { lock_.unlock(); }
  void after_fork_in_child() noexcept;

 private:
  // Beyond any device, and far from overflowing when rounded.
  static constexpr std::size_t kMaxRequest = std::size_t{1} << 56U;

  // How far one request's recovery has got.
  struct Attempt {
    std::size_t bytes = 0;
    Leeway leeway{};
    std::optional<std::chrono::steady_clock::time_point> waiting_since{};
    bool callback_spent = false;
    // Other threads keep making new memory idle, so waits and recovery in their midst have to be counted to end.
    std::uint64_t activity_seen = 0;
    int contested_rounds = 0;
  };

  std::size_t rounded(std::size_t bytes) const { return (bytes + alignment_mask_) & ~alignment_mask_; }

  std::uint64_t frees() const { return allocations_ - live_.size(); }

  std::uint64_t activity() const { return allocations_ + frees(); }
  // How many of the attempt's rounds have followed other threads' calls.
  int count_round(Attempt& attempt) const {
    if (std::exchange(attempt.activity_seen, activity()) != activity()) ++attempt.contested_rounds;
    return attempt.contested_rounds;
  }

  void* hand_out(Block* block, std::size_t bytes) noexcept {
    block->state = Block::State::allocated;
    block->requested = bytes;
    live_.insert(block);
    context_.allocated.add(block->size);
    requested_.add(bytes);
    ++allocations_;
    return reinterpret_cast<void*>(block->address);  // NOLINT(performance-no-int-to-ptr)
  }

  // core.cc
  void* allocate_slow(std::size_t bytes, Stream stream);                                     // Unlocks.
  Block* obtain(std::size_t bytes, const std::shared_ptr<Timeline>& timeline, PoolId pool);  // Unlocks.
  Arena& arena_for(const std::shared_ptr<Timeline>& timeline, PoolId pool);
  void release_slow(Block* block) noexcept;  // Unlocks.
  void require_device() const;
  void capture_ended();      // Unlocks.
  void trim_after_warmup();  // Unlocks.
  void sweep();
  void sweep_if_due();

  // recovery.cc
  void recover(Attempt& attempt, OutOfMemory::Cause cause);       // Unlocks.
  bool wait_for_any(bool drain);                                  // Unlocks.
  bool wait_for_frees(Attempt& attempt);                          // Unlocks.
  bool ask_callback(Attempt& attempt, const OutOfMemory& error);  // Unlocks.
  OutOfMemory out_of_memory(std::size_t bytes, OutOfMemory::Cause cause);

  // release.cc
  void run(Chores& chores);                                                              // Unlocks.
  bool wait(const Ticket& ticket, std::chrono::milliseconds timeout);                    // Unlocks.
  bool wait_to_save_memory(Attempt& attempt, const Arena& arena, const Ticket& ticket);  // Unlocks.
  std::vector<Ticket> idle_tickets(Occasion occasion);
  bool release_finished(std::size_t target, Occasion occasion);  // Unlocks.
  void trim(std::size_t keep_bytes);                             // Unlocks.
  void restore_reserve() noexcept;                               // Unlocks.
  void drain_streams() noexcept;

  // What a cache hit touches comes first.
  SpinLock lock_;
  bool plain_frees_ = false;
  std::size_t fast_request_limit_ = 0;  // 0 shuts the fast path.
  std::size_t alignment_mask_;
  Arena* default_arena_ = nullptr;
  LiveTable live_;
  Meter requested_;
  std::uint64_t allocations_ = 0;

  std::shared_ptr<Device> device_;
  Context context_;
  Ledger& ledger_ = context_.ledger;
  std::unique_ptr<Policy> policy_;
  Streams streams_{ledger_};
  SharedBlocks shared_{streams_};
  ArenaSet arenas_{context_, *policy_};

  int chores_running_ = 0;
  static constexpr std::size_t kFirstSweep = 16;
  std::size_t next_sweep_ = kFirstSweep;
  bool trim_after_capture_ = false;
  std::uint64_t waits_ = 0;
  std::uint64_t out_of_memory_errors_ = 0;
  std::shared_ptr<const Allocator::OutOfMemoryCallback> callback_;
  std::vector<std::thread::id> threads_in_callback_;

  std::unique_ptr<Recorder> recorder_;
  absl::flat_hash_map<const Block*, std::uint64_t> trace_ids_;
};

}  // namespace warmalloc::internal
