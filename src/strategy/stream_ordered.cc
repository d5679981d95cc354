#include "strategy/stream_ordered.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "memory/transaction.h"
#include "strategy/chunk_arena.h"

namespace warmalloc::internal {
namespace {

// The driver's pool, and its size as the quota has it. Its requests and frees stand in for cache hits, and so are made
// under the lock.
class DriverPool {
 public:
  DriverPool(Memory& memory, std::size_t cap) : memory_(memory), cap_(cap) {}
  DriverPool(const DriverPool&) = delete;
  DriverPool& operator=(const DriverPool&) = delete;
  ~DriverPool() {
    if (handle_ && used_ == 0)
      driver_.tear_down([&] { return driver_.call(&Device::StreamOrderedPools::destroy_pool, *handle_); });
  }

  std::size_t idle() const { return excess(reserved_, used_); }
  // Fragmentation can make the pool grow by this much, however much of it is idle.
  std::size_t worst_growth(std::size_t size) const { return round_up(size, driver_.info().pool_granularity); }

  // The pool grows in big steps and cannot be told not to, so a step must fit under the limit and the headroom, unless
  // the driver itself keeps the pool from growing.
  bool may_serve(std::size_t size) const {
    if (cap_ != 0 && reserved_ + driver_.info().pool_granularity > cap_ && size <= idle()) return true;
    const Quota& quota = memory_.quota;
    if (quota.bound() == Shortage::limit && worst_growth(size) > quota.room()) return false;
    std::size_t room = 0;
    const std::size_t own = excess(memory_.reserve.secured(), quota.reserved().current());
    driver_.require(quota.room_beside_headroom(own, room), "tell how much memory is free");
    return worst_growth(size) <= room;
  }

  std::optional<Address> allocate(std::size_t size, Stream stream) {
    if (!handle_) {
      Device::Pool handle{};
      driver_.require(driver_.create_pool(cap_, handle), "create a pool");
      handle_ = handle;
    }
    Address address = 0;
    const DeviceStatus status = driver_.pool_allocate(*handle_, size, stream, address);
    if (status.code == DeviceStatus::Code::out_of_memory) return std::nullopt;
    driver_.require(status, "allocate from its pool");
    used_ += size;
    refresh();
    return address;
  }

  bool free(const Block& block, const Timeline& timeline) noexcept {
    if (!driver_.pool_free(block.address, timeline.handle, timeline.id).ok()) return false;
    used_ -= block.size;
    return true;
  }

  void tear_down(const Block& block) noexcept {
    if (driver_.tear_down([&] { return driver_.pool_free(block.address, nullptr, 0); })) used_ -= block.size;
  }

  // The driver releases only what it has finished with, so this needs no fence.
  std::unique_ptr<Work> trim(std::size_t wanted) {
    if (!handle_ || idle() == 0) return nullptr;
    return std::make_unique<Trim>(*this, *handle_, wanted >= idle() ? 0 : reserved_ - wanted);
  }

 private:
  class Trim final : public Work {
   public:
    Trim(DriverPool& pool, Device::Pool handle, std::size_t keep) : pool_(pool), handle_(handle), keep_(keep) {}
    void run() noexcept override { status_ = pool_.driver_.pool_trim(handle_, keep_); }
    Answer settle() override {
      pool_.refresh();
      if (status_.code != DeviceStatus::Code::capturing) pool_.driver_.require(status_, "release memory");
      return {};
    }

   private:
    DriverPool& pool_;
    Device::Pool handle_;
    std::size_t keep_;
    DeviceStatus status_;
  };

  void refresh() noexcept {
    std::size_t bytes = 0;
    const auto read = [&] {
      return handle_ && driver_.call(&Device::StreamOrderedPools::pool_reserved, *handle_, bytes).ok();
    };
    // If the driver will not say, twice, the least that can be true has to do until the next call.
    const bool at_first_try = read();
    if (!at_first_try && !read()) bytes = std::max(reserved_, used_);
    memory_.quota.reserved().add(excess(bytes, reserved_));
    memory_.quota.reserved().subtract(excess(reserved_, bytes));
    memory_.bytes_given_up += excess(reserved_, bytes);
    if (std::exchange(reserved_, bytes) != bytes) memory_.announce_reserved();
  }

  Memory& memory_;
  Driver& driver_ = memory_.driver;
  std::size_t cap_;
  std::optional<Device::Pool> handle_;
  std::size_t reserved_ = 0;
  std::size_t used_ = 0;
};

class DriverPoolArena final : public Arena {
 public:
  DriverPoolArena(Context& context, const std::shared_ptr<Timeline>& timeline, DriverPool& pool,
                  DriverPoolArena* default_arena)
      : Arena(context, timeline),
        pool_(pool),
        default_arena_(default_arena != nullptr ? *default_arena : *this),
        near_limit_(context, timeline) {}

  ~DriverPoolArena() override {
    for (const Block* block : blocks_) pool_.tear_down(*block);
  }

  Block* take(std::size_t size) override { return near_limit_.take(size); }
  bool has_fallbacks() const override { return near_limit_.has_fallbacks(); }

  // Where the pool may not grow, plain chunks serve.
  Answer grow(std::size_t size, Retry retry) override {
    if (!pool_.may_serve(size)) return near_limit_.grow(size, retry);
    if (size > pool_.idle() && !context().frozen()) {
      // The pool's growth replaces as much of the reserve.
      Memory& memory = context().memory;
      const std::size_t keep = excess(memory.reserve.floor(), pool_.worst_growth(size));
      if (memory.reserve.spare_bytes() > 0 && memory.quota.held() > keep) {
        auto work = std::make_unique<MemoryWork>(memory);
        work->transaction.release_spares(memory.quota.held() - keep);
        return {.work = std::move(work)};
      }
    }

    context().blocks.reserve(1);
    blocks_.reserve(blocks_.size() + 1);
    const std::optional<Address> address = pool_.allocate(size, timeline()->handle);
    if (!address) return near_limit_.grow(size, retry);
    Block* block = context().blocks.make(this, nullptr, *address, size, Block::State::allocated);
    blocks_.insert(block);
    return {.block = block};
  }

  bool frees_on_stream() const override { return true; }
  void put(Block* block) noexcept override { free_on(*this, block); }
  void put_finished(Block* block) noexcept override { free_on(default_arena_, block); }

  std::unique_ptr<Work> release_idle(Eviction which) override {
    if (last_free_ <= timeline()->done) retry_failed_frees();
    if (auto work = near_limit_.release_idle(which)) return work;
    return &default_arena_ == this ? pool_.trim(which.bytes) : nullptr;
  }

  Tick idle_until() override { return std::max(last_free_, near_limit_.idle_until()); }

  bool holds_memory() const override {
    return !blocks_.empty() || near_limit_.holds_memory() || last_free_ > timeline()->done;
  }

  std::size_t largest_free() const override { return std::max(pool_.idle(), near_limit_.largest_free()); }

  // The driver does not tell how it lays the pool out, so each block stands for a chunk.
  void list(std::vector<ChunkInfo>& chunks) const override {
    near_limit_.list(chunks);
    for (const Block* block : blocks_) {
      chunks.push_back(
          {.address = block->address, .size = block->size, .stream = timeline()->handle, .blocks = {describe(*block)}});
    }
  }

  void announce_chunks(const Allocator::Observer& observer) const override { near_limit_.announce_chunks(observer); }
  void check() const override { near_limit_.check(); }

 private:
  void free_on(DriverPoolArena& carrier, Block* block) noexcept {
    carrier.last_free_ = carrier.timeline()->now;
    if (pool_.free(*block, *carrier.timeline())) {
      blocks_.erase(block);
      context().blocks.recycle(block);
    } else {
      block->state = Block::State::cached;
      block->link = std::exchange(failed_frees_, block);
    }
  }

  void retry_failed_frees() {
    for (Block* next = std::exchange(failed_frees_, nullptr); next != nullptr;) {
      put_finished(std::exchange(next, next->link));
    }
  }

  DriverPool& pool_;
  DriverPoolArena& default_arena_;
  ChunkArena near_limit_;
  absl::flat_hash_set<Block*> blocks_;
  Block* failed_frees_ = nullptr;
  Tick last_free_{};
};

class StreamOrderedPolicy final : public Policy {
 public:
  explicit StreamOrderedPolicy(Context& context)
      : context_(context), pool_(context.memory, context.options.memory_limit) {}

  Strategy strategy() const override { return Strategy::cuda_malloc_async; }

  std::unique_ptr<Arena> open_arena(std::shared_ptr<Timeline> timeline) override {
    auto arena = std::make_unique<DriverPoolArena>(context_, timeline, pool_, default_arena_);
    if (default_arena_ == nullptr) default_arena_ = arena.get();
    return arena;
  }

 private:
  Context& context_;
  DriverPool pool_;
  DriverPoolArena* default_arena_ = nullptr;
};

}  // namespace

std::unique_ptr<Policy> make_stream_ordered_policy(Context& context) {
  return std::make_unique<StreamOrderedPolicy>(context);
}

}  // namespace warmalloc::internal
