#include "strategy/stream_ordered.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "strategy/chunk_arena.h"

namespace warmalloc::internal {
namespace {

// The driver's pool, and its size as the ledger has it.
class DriverPool {
 public:
  DriverPool(Ledger& ledger, std::size_t cap) : ledger_(ledger), cap_(cap) {}
  DriverPool(const DriverPool&) = delete;
  DriverPool& operator=(const DriverPool&) = delete;
  ~DriverPool() {
    if (handle_ && used_ == 0) ledger_.tear_down([&] { return ledger_.device().destroy_pool(*handle_); });
  }

  std::size_t idle() const { return excess(reserved_, used_); }
  // Fragmentation can make the pool grow by this much, however much of it is idle.
  std::size_t worst_growth(std::size_t size) const { return round_up(size, ledger_.info().pool_granularity); }

  // Whether the driver itself will keep the pool from growing.
  bool is_at_cap() const { return cap_ != 0 && reserved_ + ledger_.info().pool_granularity > cap_; }

  Refusal allocate(std::size_t size, Stream stream, Address& address) {
    Device& device = ledger_.device();
    if (!handle_) {
      Device::Pool handle{};
      ledger_.require(ledger_.count(device.create_pool(cap_, handle)), "create a pool");
      handle_ = handle;
    }
    const DeviceStatus status = ledger_.count(device.pool_allocate(*handle_, size, stream, address));
    if (status.code == DeviceStatus::Code::out_of_memory) return OutOfMemory::Cause::device;
    ledger_.require(status, "allocate from its pool");
    used_ += size;
    refresh();
    return {};
  }

  bool free(const Block& block, const StreamClock& clock) noexcept {
    if (!ledger_.count(ledger_.device().pool_free(block.address, clock.handle, clock.id)).ok()) return false;
    used_ -= block.size;
    return true;
  }

  void tear_down(const Block& block) noexcept {
    if (ledger_.tear_down([&] { return ledger_.device().pool_free(block.address, nullptr, 0); })) used_ -= block.size;
  }

  // The driver releases only what it has finished with, so this needs no fence.
  std::size_t trim(std::size_t wanted, Chores& chores) {
    if (!handle_ || idle() == 0) return 0;
    const std::size_t bytes = std::min(wanted, idle());
    chores.push_back(std::make_unique<Trim>(*this, *handle_, bytes == idle() ? 0 : reserved_ - bytes));
    return bytes;
  }

 private:
  class Trim final : public Chore {
   public:
    Trim(DriverPool& pool, Device::Pool handle, std::size_t keep) : pool_(pool), handle_(handle), keep_(keep) {}
    DeviceStatus run(Device& device) noexcept override { return device.pool_trim(handle_, keep_); }
    void settle(bool /*succeeded*/) noexcept override {
      pool_.ledger_.count_calls(1);
      pool_.refresh();
    }

   private:
    DriverPool& pool_;
    Device::Pool handle_;
    std::size_t keep_;
  };

  void refresh() noexcept {
    std::size_t bytes = 0;
    const auto read = [&] {
      return handle_ && !ledger_.device_gone() && ledger_.observe(ledger_.device().pool_reserved(*handle_, bytes)).ok();
    };
    // If the driver will not say, twice, the least that can be true has to do until the next call.
    const bool at_first_try = read();
    if (!at_first_try && !read()) bytes = std::max(reserved_, used_);
    ledger_.charge(excess(bytes, reserved_));
    ledger_.refund(excess(reserved_, bytes));
    reserved_ = bytes;
  }

  Ledger& ledger_;
  std::size_t cap_;
  std::optional<Device::Pool> handle_;
  std::size_t reserved_ = 0;
  std::size_t used_ = 0;
};

class PoolArena final : public Arena {
 public:
  PoolArena(Context& context, const std::shared_ptr<StreamClock>& clock, DriverPool& pool, PoolArena* default_arena)
      : Arena(context, clock),
        pool_(pool),
        default_arena_(default_arena != nullptr ? *default_arena : *this),
        near_limit_(context, clock) {}

  ~PoolArena() override {
    for (const Block* block : blocks_) pool_.tear_down(*block);
  }

  Block* take(std::size_t size) override { return near_limit_.take(size); }

  Growth grow(std::size_t size, Leeway leeway, Chores& chores) override {
    Ledger& ledger = context().ledger;
    // The pool grows in big steps and cannot be told not to. Where a step could pass the limit, plain chunks serve.
    const bool cannot_grow = pool_.is_at_cap() && size <= pool_.idle();
    if (!cannot_grow && ledger.admit(pool_.worst_growth(size))) return near_limit_.grow(size, leeway, chores);
    if (leeway.may_release && size > pool_.idle()) ledger.make_way(pool_.worst_growth(size), chores);
    if (!chores.empty()) return {};

    context().blocks.reserve(1);
    blocks_.reserve(blocks_.size() + 1);
    Address address = 0;
    if (pool_.allocate(size, clock()->handle, address)) return near_limit_.grow(size, leeway, chores);
    Block* block = context().blocks.make(this, address, size, Block::State::allocated);
    blocks_.insert(block);
    return {.block = block};
  }

  bool frees_on_stream() const override { return true; }
  void put(Block* block) noexcept override { free_on(*this, block); }
  void put_finished(Block* block) noexcept override { free_on(default_arena_, block); }

  std::size_t release_idle(std::size_t wanted, Occasion occasion, Chores& chores) override {
    if (last_free_ <= clock()->done) retry_failed_frees();
    const std::size_t released = near_limit_.release_idle(wanted, occasion, chores);
    return released + (&default_arena_ == this ? pool_.trim(excess(wanted, released), chores) : 0);
  }

  Tick idle_until(Occasion occasion) override { return std::max(last_free_, near_limit_.idle_until(occasion)); }

  bool holds_memory() const override {
    return !blocks_.empty() || near_limit_.holds_memory() || last_free_ > clock()->done;
  }

  std::size_t largest_free() override { return std::max(pool_.idle(), near_limit_.largest_free()); }

  // The driver does not tell how it lays the pool out, so each block stands for a chunk.
  void list(std::vector<ChunkInfo>& chunks) override {
    near_limit_.list(chunks);
    for (const Block* block : blocks_) {
      chunks.push_back({.address = block->address, .size = block->size, .blocks = {describe(*block)}});
    }
  }

 private:
  void free_on(PoolArena& carrier, Block* block) noexcept {
    carrier.last_free_ = carrier.clock()->now;
    if (pool_.free(*block, *carrier.clock())) {
      blocks_.erase(block);
      context().blocks.recycle(block);
    } else {
      block->state = Block::State::cached;
      block->link = std::exchange(failed_frees_, block);
    }
  }

  void retry_failed_frees() {
    for (Block* next = std::exchange(failed_frees_, nullptr); next != nullptr && !context().ledger.device_gone();) {
      put_finished(std::exchange(next, next->link));
    }
  }

  DriverPool& pool_;
  PoolArena& default_arena_;
  ChunkArena near_limit_;
  absl::flat_hash_set<Block*> blocks_;
  Block* failed_frees_ = nullptr;
  Tick last_free_ = 0;
};

class StreamOrderedPolicy final : public Policy {
 public:
  explicit StreamOrderedPolicy(Context& context)
      : context_(context), pool_(context.ledger, context.options.memory_limit) {}

  Strategy strategy() const override { return Strategy::cuda_malloc_async; }

  std::unique_ptr<Arena> open_arena(std::shared_ptr<StreamClock> clock) override {
    auto arena = std::make_unique<PoolArena>(context_, clock, pool_, default_arena_);
    if (default_arena_ == nullptr) default_arena_ = arena.get();
    return arena;
  }

 private:
  Context& context_;
  DriverPool pool_;
  PoolArena* default_arena_ = nullptr;
};

}  // namespace

std::unique_ptr<Policy> make_stream_ordered_policy(Context& context) {
  return std::make_unique<StreamOrderedPolicy>(context);
}

}  // namespace warmalloc::internal
