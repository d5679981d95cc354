// The work of changing which of the heaps' addresses have memory.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "memory/transaction.h"
#include "strategy/mapped/window.h"

namespace warmalloc::internal {

// Which idle extents may be taken from a heap.
struct Eviction {
  const RangeSet* keep = nullptr;  // None that overlaps these.
  bool unfinished_too = false;
  bool on_host_too = true;
  std::size_t most_blocks = SIZE_MAX;  // To look into.
};

// Takes idle extents from some places, and puts memory behind a window, or does just one of the two. First claim the
// window, if any; then evict; then end with `back` or `release`.
class Remap final : public Work {
 public:
  using Deliver = std::function<Block*(Block*)>;

  explicit Remap(Context& context) : context_(context), transaction_(context.memory) {}

  // The window's blocks are the heap's own. Its holes are filled out to multiples of `unit`, but not past `bounds`.
  // Returns the bytes to be mapped.
  std::size_t claim(Heap& heap, const Window& window, std::size_t unit, Range bounds = kAllAddresses);
  // Claims about `bytes`, as far as there are any, and returns how many.
  std::size_t evict(Heap& heap, std::size_t bytes, const Eviction& which);
  std::size_t extents_evicted() const { return extents_evicted_; }

  // Gives the last `unit`, which the window may share with the next block, an extent of its own.
  void part_from_next_block(std::size_t unit);
  // `deliver` gets the window's block, under the lock, and returns the answer's.
  void back(std::size_t extent_size, bool may_use_host, Deliver deliver);
  // The extents go to the driver, or to the reserve if there is one.
  void release();
  // Any stream may have used a pool's memory, by launching its graphs, so the whole device is waited for first.
  void synchronize_first() { synchronizes_ = true; }

  void run() noexcept override;
  Answer settle() override;

 private:
  Context& context_;
  Transaction transaction_;
  std::vector<Block*> evicted_;
  std::size_t extents_evicted_ = 0;
  Block* claimed_ = nullptr;
  Range window_;
  // Of the window's range. Extents are laid out from there, so that the driver's choice of addresses changes nothing.
  Address origin_ = 0;
  std::vector<Range> holes_;
  Deliver deliver_;
  bool synchronizes_ = false;
  DeviceStatus synchronized_;
};

// Reserves `wanted` bytes of addresses for the heap, or failing that `needed`.
class AddRange final : public Work {
 public:
  AddRange(Context& context, Heap& heap, std::size_t needed, std::size_t wanted);

  void run() noexcept override;
  Answer settle() override;
  // Empty until it has run, and if it failed.
  Range range() const { return range_; }

 private:
  Driver& driver_;
  Heap& heap_;
  std::size_t needed_;
  std::size_t wanted_;
  Range range_;
  DeviceStatus status_;
};

// Enough for the heap to grow in place for long.
std::unique_ptr<Work> add_range_for(Context& context, Heap& heap, std::size_t size, bool for_small_blocks);

}  // namespace warmalloc::internal
