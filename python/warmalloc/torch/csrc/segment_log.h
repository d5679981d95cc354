// Gives the history its events for the allocator's memory, so that they add up to the segments of a snapshot.
// The allocator announces none. They are the difference between two readings of its chunks.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "gpu.h"
#include "history.h"
#include "layout.h"
#include "pools.h"

namespace warmalloc::pytorch {

class SegmentLog {
 public:
  SegmentLog(Gpu& gpu, Pools& pools, History& history) : gpu_(gpu), pools_(pools), history_(history) {}

  // What is held when the history starts has no event.
  void start() {
    const std::lock_guard lock(mutex_);
    known_ = read();
  }

  // Cheap unless the driver has been called since the last reading.
  void catch_up(const Context& context) {
    if (history_.enabled() && stats(gpu_.index()).driver_calls != driver_calls_) compare(context);
  }

  void compare(const Context& context) {
    if (!history_.enabled()) return;
    const std::lock_guard lock(mutex_);
    Ranges now = read();
    record_difference(History::Entry::SEGMENT_UNMAP, known_, now, context);
    record_difference(History::Entry::SEGMENT_MAP, now, known_, context);
    known_ = std::move(now);
  }

 private:
  using Range = History::Range;
  using Ranges = std::vector<Range>;  // Ascending and disjoint.

  static std::uintptr_t end_of(const Range& range) { return range.address + range.size; }

  Ranges read() {
    driver_calls_ = stats(gpu_.index()).driver_calls;
    Ranges ranges;
    for (const caching::SegmentInfo& it : allocator_segments(gpu_, pools_)) {
      ranges.push_back({it.address, it.total_size, static_cast<cudaStream_t>(it.stream), it.owner_private_pool_id});
    }
    return ranges;
  }

  // An event for each part of `ranges` that `others` lacks. PyTorch's viewer joins neighbours only within a stream, so
  // memory that changes its stream goes and comes again.
  void record_difference(History::Entry::Action action, const Ranges& ranges, const Ranges& others,
                         const Context& context) {
    for (const Range& range : ranges) {
      std::uintptr_t from = range.address;
      const auto record_up_to = [&](std::uintptr_t to) {
        if (from < to) history_.record(action, gpu_.index(), {from, to - from, range.stream, range.pool}, context);
      };
      for (auto other = std::ranges::upper_bound(others, from, {}, end_of);
           other != others.end() && other->address < end_of(range); ++other) {
        if (other->stream != range.stream) continue;
        record_up_to(other->address);
        from = end_of(*other);
      }
      record_up_to(end_of(range));
    }
  }

  Gpu& gpu_;
  Pools& pools_;
  History& history_;
  std::atomic<std::uint64_t> driver_calls_ = 0;
  std::mutex mutex_;
  Ranges known_;
};

}  // namespace warmalloc::pytorch
