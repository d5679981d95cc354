#include "strategy/private_arena.h"

#include <algorithm>
#include <utility>

#include "strategy/chunk_arena.h"
#include "strategy/planned/paged_heap.h"

namespace warmalloc::internal {
namespace {

// A capture cannot release the reserve's spare pages to make room for a chunk, but it can map them. They stay where
// they are mapped for the pool's life.
class SparePageArena final : public Arena {
 public:
  using Arena::Arena;

  Block* take(std::size_t size) override { return heap_.take(size); }
  void put(Block* block) noexcept override { heap_.put(block); }

  // Gives no block if there are too few spare pages.
  Growth grow(std::size_t size, Leeway leeway, Chores& /*chores*/) override {
    Ledger& ledger = context().ledger;
    if (size > ledger.spare_pages() * ledger.info().page_size) return {};
    if (!heap_.best_window(size, {}) && !heap_.add_range(size, std::max(size, heap_.address_space()))) return {};
    const std::optional<Window> window = heap_.best_window(size, {});
    return {.block = window && window->missing <= ledger.spare_pages() ? heap_.fill(*window, leeway) : nullptr};
  }

  std::size_t release_idle(std::size_t wanted, Occasion /*occasion*/, Chores& chores) override {
    return heap_.evict_bytes(wanted, chores);
  }
  Tick idle_until(Occasion /*occasion*/) override { return heap_.idle_until({}); }

  void regrant() override { heap_.regrant(); }
  bool holds_memory() const override { return heap_.mapped_bytes() > 0; }
  std::size_t largest_free() override { return heap_.largest_free(); }
  void list(std::vector<ChunkInfo>& chunks) override { heap_.list(chunks); }

 private:
  PagedHeap heap_{context(), *this};
};

class PrivateArena final : public ChunkArena {
 public:
  using ChunkArena::ChunkArena;

  Block* take(std::size_t size) override {
    Block* block = ChunkArena::take(size);
    return block == nullptr && pages_ != nullptr ? pages_->take(size) : block;
  }

  Growth grow(std::size_t size, Leeway leeway, Chores& chores) override {
    Growth growth = add_chunk(size, size, leeway, chores);
    if (!growth.refusal || context().ledger.spare_pages() == 0) return growth;
    if (pages_ == nullptr) pages_ = std::make_unique<SparePageArena>(context(), clock());
    Block* block = pages_->grow(size, leeway, chores).block;
    return block != nullptr ? Growth{.block = block} : growth;
  }

  std::size_t release_idle(std::size_t wanted, Occasion occasion, Chores& chores) override {
    const std::size_t released = ChunkArena::release_idle(wanted, occasion, chores);
    return released + (pages_ != nullptr ? pages_->release_idle(excess(wanted, released), occasion, chores) : 0);
  }

  Tick idle_until(Occasion occasion) override {
    return std::max(ChunkArena::idle_until(occasion), pages_ != nullptr ? pages_->idle_until(occasion) : 0);
  }

  void regrant() override {
    if (pages_ != nullptr) pages_->regrant();
  }

  bool holds_memory() const override {
    return ChunkArena::holds_memory() || (pages_ != nullptr && pages_->holds_memory());
  }

  std::size_t largest_free() override {
    return std::max(ChunkArena::largest_free(), pages_ != nullptr ? pages_->largest_free() : 0);
  }

  void list(std::vector<ChunkInfo>& chunks) override {
    ChunkArena::list(chunks);
    if (pages_ != nullptr) pages_->list(chunks);
  }

 private:
  std::unique_ptr<SparePageArena> pages_;  // Made only when needed: there can be thousands of pools.
};

}  // namespace

std::unique_ptr<Arena> make_private_arena(Context& context, std::shared_ptr<StreamClock> clock) {
  return std::make_unique<PrivateArena>(context, std::move(clock));
}

}  // namespace warmalloc::internal
