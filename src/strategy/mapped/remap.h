// Backing: the work of changing which of the heaps' addresses have memory.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "memory/transaction.h"
#include "strategy/mapped/window.h"

namespace warmalloc::internal {

// Gets a request's block under the lock, once the block has memory, and returns the block for the answer.
using Deliver = std::function<Block*(Block*)>;

// How the memory that a window lacks is cut into extents.
struct Layout {
  Address origin = 0;              // Extents end at the multiples of `unit` from here.
  std::size_t unit = 0;            // Whole pages.
  std::size_t fill = 0;            // Extents reach at most this far past the window, so the next block needs no call.
  Range whole{};                   // These pages get one extent instead.
  Range tail{};                    // This page, just past the window, gets memory too. See kTail.
  bool replaces_oversize = false;  // Idle oversize extents that the block would pin are released first.
};

// Takes idle extents from some places, and puts memory behind a window, or does just one of the two. First claim the
// window, if any; then evict; then end with `back` or `release`.
class Remap final : public Work {
 public:
  explicit Remap(Context& context) : context_(context), transaction_(context.memory) {}

  // Claims the window, which lies in one gap of the heap, and the oversize extents to be replaced there. Returns the
  // bytes to be mapped.
  std::size_t claim(Heap& heap, const Window& window, const Layout& layout);
  // Claims extents in these gaps of the heap, in their order and each from its far end. Returns the bytes claimed.
  std::size_t evict(Heap& heap, std::span<Block* const> gaps, const Eviction& which);
  // Claims the extents that an earlier failure has left in the heap, neither usable nor unmapped.
  void evict_lost(Heap& heap);
  std::size_t extents_evicted() const { return extents_evicted_; }
  std::size_t bytes_evicted() const { return bytes_evicted_; }
  // The part of those that `evict` has claimed, and the blocks in which it lies. The rest is replaced in the window.
  std::size_t bytes_moved() const { return bytes_evicted_ - bytes_replaced_; }
  std::span<Block* const> evicted() const { return evicted_; }
  bool has_evicted_oversize() const { return has_evicted_oversize_; }

  // The evicted extents go behind the window, with new ones for what is still lacking.
  void back(Tier tier, Deliver deliver);
  // The evicted extents go to the driver, or to the reserve if there is one. With `synchronizes`, the whole device is
  // waited for first.
  void release(bool synchronizes = false);

  void run() noexcept override;
  Answer settle() override;

 private:
  std::vector<Range> choose_extents(Range gap, Range tail, std::size_t bytes, const Eviction& which) const;
  void vacate(Range place);
  void wait_for(const Heap& heap, Tick tick);
  void cut_into_extents(Range hole, const Layout& layout);

  Context& context_;
  const PageTable& pages_ = context_.memory.pages;
  Transaction transaction_;
  std::vector<Block*> evicted_;
  std::size_t extents_evicted_ = 0;
  std::size_t bytes_evicted_ = 0;
  std::size_t bytes_replaced_ = 0;
  bool has_evicted_oversize_ = false;
  Block* claimed_ = nullptr;
  Range window_;
  std::vector<Range> places_;  // Of the extents to be mapped.
  Deliver deliver_;
  bool synchronizes_ = false;
  DeviceStatus synchronized_;
};

// Reserves enough addresses for the heap to grow in place for long, or failing that, enough for `size`.
std::unique_ptr<Work> add_range_for(Context& context, Heap& heap, std::size_t size);

}  // namespace warmalloc::internal
