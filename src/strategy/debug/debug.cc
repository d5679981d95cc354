#include "strategy/debug/debug.h"

#include <type_traits>
#include <utility>

#include "absl/strings/str_format.h"
#include "strategy/chunk_arena.h"
#include "strategy/debug/guarded_arena.h"
#include "strategy/debug/quarantine.h"
#include "warmalloc/errors.h"

namespace warmalloc::internal {
namespace {

// An arena whose freed blocks pass through the quarantine.
template <class Base>
class CheckedArena final : public Base {
 public:
  CheckedArena(Context& context, std::shared_ptr<Timeline> timeline, Quarantine& quarantine)
      : Base(context, std::move(timeline)), quarantine_(quarantine) {}

  Block* take(std::size_t size) override { return Base::take(with_redzone(size)); }

  Answer grow(std::size_t size, Retry retry) override {
    std::unique_ptr<Work> check = retry.may_wait ? quarantine_.make_room() : nullptr;
    return check != nullptr ? Answer{.work = std::move(check)} : Base::grow(with_redzone(size), retry);
  }

  void note_allocated(Block* block) noexcept override { quarantine_.note_allocated(block); }
  void note_pending(Block* block) override { quarantine_.note_freed(*block); }

  void put(Block* block) noexcept override {
    if (block->state == Block::State::cached) return Base::put(block);  // It is back from the quarantine.
    quarantine_.note_freed(*block);
    quarantine_.hold(block, this->timeline()->life != Timeline::Life::ended);
  }

  // The free lies in the past, so only a permanent stream is sure to be there still.
  void put_finished(Block* block) noexcept override {
    quarantine_.hold(block, this->timeline()->life == Timeline::Life::permanent);
  }

 private:
  // A block that no unmapped page follows gets some more bytes, in which an overrun shows.
  static std::size_t with_redzone(std::size_t size) {
    constexpr std::size_t kRedzone = 512;  // A multiple of either alignment.
    return std::is_same_v<Base, GuardedArena> && size > kLargestSmall ? size : size + kRedzone;
  }

  Quarantine& quarantine_;
};

class DebugPolicy final : public Policy {
 public:
  explicit DebugPolicy(Context& context) : context_(context) {}

  Strategy strategy() const override {
    const Strategy chosen = context_.options.strategy;
    return chosen == Strategy::planned && context_.memory.page_size() == 0 ? Strategy::auto_growth : chosen;
  }

  // Whoever has chosen another strategy than `planned` may rely on memory that is not mapped, as CUDA IPC does.
  std::unique_ptr<Arena> open_arena(std::shared_ptr<Timeline> timeline) override {
    if (strategy() != Strategy::planned) {
      return std::make_unique<CheckedArena<ChunkArena>>(context_, std::move(timeline), quarantine_);
    }
    return std::make_unique<CheckedArena<GuardedArena>>(context_, std::move(timeline), quarantine_);
  }

  std::unique_ptr<Work> end_quarantine() override { return quarantine_.end(); }
  void report(Stats& stats) const override { stats.no_plan_reason = "FLAGS_warmalloc_debug is on"; }

 private:
  Context& context_;
  Quarantine quarantine_{context_};
};

}  // namespace

std::unique_ptr<Policy> make_debug_policy(Context& context) {
  const Driver& driver = context.memory.driver;
  if (driver.has<Device::Poisoning>()) return std::make_unique<DebugPolicy>(context);
  throw Error(ErrorCode::unsupported,
              absl::StrFormat("FLAGS_warmalloc_debug needs memory that can be poisoned, which device %d (%s) lacks",
                              driver.info().ordinal, driver.info().name));
}

}  // namespace warmalloc::internal
