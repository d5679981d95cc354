// What the allocator asks of a strategy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "strategy/block.h"
#include "strategy/chore.h"
#include "strategy/ledger.h"
#include "strategy/meter.h"
#include "support/log.h"
#include "warmalloc/options.h"
#include "warmalloc/stats.h"

namespace warmalloc::internal {

// All that a strategy knows of a stream. Memory is stamped with `now` when it is freed, and the stream has finished
// with it once `done` has caught up. The allocator moves both hands.
struct StreamClock {
  Stream handle = nullptr;
  std::uint64_t id = 0;
  Tick now = 0;
  Tick done = 0;
};

// "Wait until this stream has finished with what was freed up to this tick."
struct Ticket {
  std::shared_ptr<StreamClock> clock;
  Tick tick = 0;

  bool outstanding() const { return clock != nullptr && tick > clock->done; }
};

// What one allocator's arenas share.
struct Context {
  Context(Device& device, Options settings)
      : options(std::move(settings)), log(options.log_level), ledger(device, options, log) {}

  void set_warmup(bool on) {
    warmup = on;
    allocated.set_warmup(on);
    ledger.reserved().set_warmup(on);
  }

  Meter allocated;
  BlockPool blocks;
  bool warmup = true;
  const Options options;
  const Log log;
  Ledger ledger;
};

// What a request that missed the cache may ask for.
struct Leeway {
  bool may_release = true;  // Not while a capture is open.
  bool may_wait = true;     // Not after a wait has timed out.
};

// One of: a block; a refusal; a ticket worth waiting for; or nothing, which means "do the chores and ask again".
struct Growth {
  Block* block = nullptr;
  Refusal refusal{};
  Ticket wait{};
};

enum class Occasion { shortage, trim };

// The memory of one stream. Its methods run under the allocator's lock, and none of them waits.
class Arena {
 public:
  Arena(Context& context, std::shared_ptr<StreamClock> clock) : context_(context), clock_(std::move(clock)) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  // Returns all memory to the driver. The stream has finished with it.
  virtual ~Arena() = default;

  // Serves from the cache, or returns null. Takes no memory from the driver.
  virtual Block* take(std::size_t size) = 0;
  // Serves a request that `take` has just missed.
  virtual Growth grow(std::size_t size, Leeway leeway, Chores& chores) = 0;
  virtual void put(Block* block) noexcept = 0;

  // Whether `put` queues work on the stream. If so, a block that has been pending comes back through `put_finished`,
  // once its own stream has finished with it too: that stream may be gone by then.
  virtual bool frees_on_stream() const { return false; }
  virtual void put_finished(Block* block) noexcept { put(block); }

  // Detaches about `wanted` bytes of the idle memory that the stream has finished with, and returns how much.
  virtual std::size_t release_idle(std::size_t wanted, Occasion occasion, Chores& chores) = 0;
  // The tick by which the stream will have finished with all that release_idle could detach.
  virtual Tick idle_until(Occasion occasion) = 0;

  // Opens its memory to the device's peers again.
  virtual void regrant() {}
  virtual bool holds_memory() const = 0;
  virtual std::size_t largest_free() = 0;
  // Leaves `stream` and `pool` to the caller.
  virtual void list(std::vector<ChunkInfo>& chunks) = 0;

  const std::shared_ptr<StreamClock>& clock() const { return clock_; }

 protected:
  Context& context() const { return context_; }

 private:
  Context& context_;
  std::shared_ptr<StreamClock> clock_;
};

// A strategy: it makes each stream's arena, and holds what they share.
class Policy {
 public:
  virtual ~Policy() = default;

  virtual Strategy strategy() const = 0;
  virtual std::unique_ptr<Arena> open_arena(std::shared_ptr<StreamClock> clock) = 0;

  virtual bool trims_after_warmup() const { return false; }
  virtual bool trims_at_every_free() const { return false; }
  // The user has called set_warmup, and the context already shows it.
  virtual void warmup_set(bool /*on*/) {}

  virtual void report(Stats& stats) const { stats.no_plan_reason = "only the strategy `planned` makes plans"; }
  virtual std::vector<PlanInfo> plans() const { return {}; }
};

// Follows the options as far as the device allows. Throws Error where it cannot.
std::unique_ptr<Policy> make_policy(Context& context);

}  // namespace warmalloc::internal
