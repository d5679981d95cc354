// The allocator's lock, the state that it guards, and the life of a block: request, use on other streams, free.
//
// A cache hit is `allocate` and `release` below. A miss is in misses.cc, and any other free in frees.cc. Everything
// else that an Allocator does is built on `state()`, which needs either a `Locked` or an `Update`.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "core/leak_watch.h"
#include "core/overflow.h"
#include "core/recovery.h"
#include "core/tags.h"
#include "explain/survey.h"
#include "support/lock.h"
#include "warmalloc/allocator.h"

namespace warmalloc::internal {

// Beyond any device, and far from overflowing when rounded.
inline constexpr std::size_t kMaxRequest = std::size_t{1} << 56U;

// All that the lock guards. What a cache hit touches comes first.
struct CoreState {
  CoreState(Device& device, const Options& options) : context(device, options) {}

  LiveTable live;
  Meter requested;
  Context context;
  Arenas arenas{context};
  WorkRunner runner{context};
  Reclaimer reclaimer{context, arenas, runner};
  Recovery recovery{context, live, arenas, runner, reclaimer};
  Tags tags;
  LeakWatch leak_watch{context, live, arenas};
  Overflow overflow{context};

  std::shared_ptr<const Allocator::OutOfMemoryCallback> callback;
  std::vector<std::thread::id> threads_in_callback;
  std::uint64_t out_of_memory_errors = 0;
  bool was_refused_in_capture = false;  // Since the last capture was prepared.
  bool trims_after_capture = false;     // Warmup has ended during a capture, which put off its trim.
};

class Core {
 public:
  // Holds the lock for a call that may change how much memory is held, or where requests go. Its end is the one place
  // that restores what such a call may disturb: whether the cache hit is open, and the size of the reserve.
  class ABSL_SCOPED_LOCKABLE Update {
   public:
    explicit Update(Core& core) ABSL_EXCLUSIVE_LOCK_FUNCTION(core.lock_) : core_(core) { core.lock_.lock(); }
    Update(const Update&) = delete;
    Update& operator=(const Update&) = delete;
    ~Update() ABSL_UNLOCK_FUNCTION();

   private:
    Core& core_;
  };

  Core(std::shared_ptr<Device> device, const Options& options);

  // Throws OutOfMemory with only the first line of its text.
  void* allocate(std::size_t bytes, Stream stream) {
    {
      const Locked locked(lock_);
      const Lane& lane = lane_of(stream);
      // Zero bytes wrap around, and so count as a miss.
      if (lane.stream == stream && bytes - 1 < largest_hit_) [[likely]] {
        if (Block* block = lane.arena->take(rounded(bytes))) [[likely]] {
          block->plain = has_plain_frees_;
          return hand_out(block, bytes);
        }
      }
    }
    return allocate_slow({.bytes = bytes, .stream = stream});
  }

  // Returns false, silently, if `pointer` is not a live block.
  bool release(void* pointer) noexcept {
    const Locked locked(lock_);
    Block* block = state_.live.remove(reinterpret_cast<Address>(pointer));
    if (block == nullptr) [[unlikely]] {
      return false;
    }
    state_.context.allocated.subtract(block->size);
    state_.requested.subtract(block->requested);
    if (block->plain) [[likely]] {
      block->arena->put(block);
    } else {
      release_slow(block);
    }
    return true;
  }

  // Serves any request, whether or not it would be a hit.
  void* allocate_slow(const BlockRequest& request, const std::function<bool()>* rescue = nullptr)
      ABSL_LOCKS_EXCLUDED(lock_);
  void* allocate_at(const BlockRequest& request, Address address) ABSL_LOCKS_EXCLUDED(lock_);
  void record_stream(void* pointer, Stream stream, bool hands_over) ABSL_LOCKS_EXCLUDED(lock_);
  void retire_stream(Stream stream) ABSL_LOCKS_EXCLUDED(lock_);

  Lock& lock() ABSL_LOCK_RETURNED(lock_) { return lock_; }
  CoreState& state() ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) { return state_; }
  // Throws Error(invalid_pointer), which says that `action` cannot be done, unless `pointer` is a live block.
  Block* live_block(const void* pointer, const char* action) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  // These need no lock.
  Device& device() const { return *device_; }
  Driver& driver() const { return driver_; }
  const Options& options() const { return options_; }
  const Log& log() const { return log_; }
  // Throws Error(no_device) once the process is exiting, or in a forked child.
  void require_device() const;

  // The allocator's figures now, beside what `refusal` says of a request. It first lets go of the lock to ask the
  // driver.
  Survey survey(const OutOfMemory::Details& refusal) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  // Gives the user's callback its chance to free something. Returns whether the request should be tried again.
  bool ask_callback(const BlockRequest& request, Attempt& attempt) ABSL_LOCKS_EXCLUDED(lock_);
  // Counts an out-of-memory error, and returns it to be thrown.
  OutOfMemory refuse(const BlockRequest& request, Shortage shortage) ABSL_LOCKS_EXCLUDED(lock_);

 private:
  static constexpr unsigned kLaneBits = 7;

  // The cache hit's way from a permanent stream to its arena. An unused lane has the null stream, which hashes to the
  // first lane, and so matches no request.
  struct Lane {
    Stream stream = nullptr;
    Arena* arena = nullptr;
  };

  Lane& lane_of(Stream stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    return lanes_[scramble(reinterpret_cast<Address>(stream)) >> (64 - kLaneBits)];
  }
  std::size_t rounded(std::size_t bytes) const { return (bytes + alignment_mask_) & ~alignment_mask_; }

  void* hand_out(Block* block, std::size_t bytes) noexcept ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_) {
    block->state = Block::State::allocated;
    block->requested = bytes;
    state_.live.insert(block);
    state_.context.allocated.add(block->size);
    state_.requested.add(bytes);
    ++state_.context.allocations;
    return reinterpret_cast<void*>(block->address);  // NOLINT(performance-no-int-to-ptr)
  }

  void* serve(const BlockRequest& request, Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  Answer ask_arena(Arena& arena, std::size_t size, Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  Tag tag_for(const BlockRequest& request, PoolId pool, Tier tier) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  Tier choose_tier(const BlockRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  bool begin_overflow(Tier& tier) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void* hand_out_slow(Block* block, const BlockRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void release_slow(Block* block) noexcept ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);
  void give_back(Block* block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  Lock lock_;
  bool has_plain_frees_ ABSL_GUARDED_BY(lock_) = false;  // A free on a permanent stream needs only its arena.
  std::size_t largest_hit_ ABSL_GUARDED_BY(lock_) = 0;   // 0 makes every request a miss.
  const std::size_t alignment_mask_;
  const std::shared_ptr<Device> device_;
  CoreState state_ ABSL_GUARDED_BY(lock_);
  std::array<Lane, std::size_t{1} << kLaneBits> lanes_ ABSL_GUARDED_BY(lock_){};

  // The parts of the state that are constant or thread-safe.
  Driver& driver_;
  const Options& options_;
  const Log& log_;
};

}  // namespace warmalloc::internal
