// warmalloc's statistics and chunks, in the terms of memory_stats and memory_snapshot.
#pragma once

#include <warmalloc/stats.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "blocks.h"
#include "pools.h"
#include "versions.h"

namespace warmalloc::pytorch {

// The device's chunks, less those that the native allocator lists as the segments of pools.
inline std::vector<ChunkInfo> shared_chunks(Gpu& gpu, const Pools& pools) {
  if (!gpu.is_active()) return {};
  std::vector<ChunkInfo> chunks = gpu.allocator().chunks();
  std::erase_if(chunks, [&](const ChunkInfo& chunk) {
    return chunk.pool != PoolId::none && std::ranges::any_of(chunk.blocks, [&](const BlockInfo& block) {
             return pools.is_segment(reinterpret_cast<const void*>(block.address));
           });
  });
  return chunks;
}

// warmalloc does not say which chunks serve small blocks, so they are known by their contents, or else their size.
inline std::size_t size_class(const ChunkInfo& chunk) {
  std::size_t largest = 0;
  for (const BlockInfo& block : chunk.blocks) {
    if (block.state != BlockState::free) largest = std::max(largest, block.size);
  }
  if (largest != 0) return size_class(largest);
  return chunk.size <= c10::CachingAllocator::kSmallBuffer ? kSmall : kLarge;
}

inline caching::SegmentInfo to_segment(const ChunkInfo& chunk, c10::DeviceIndex device) {
  caching::SegmentInfo segment;
  segment.device = device;
  segment.address = chunk.address;
  segment.total_size = chunk.size;
  segment.stream = static_cast<cudaStream_t>(chunk.stream);
  segment.is_large = size_class(chunk) == kLarge;
  for (const BlockInfo& block : chunk.blocks) {
    caching::BlockInfo& info = segment.blocks.emplace_back();
    info.size = block.size;
    info.requested_size = block.requested;
    info.allocated = block.state == BlockState::allocated;
    info.active = block.state != BlockState::free;
    if (info.allocated) segment.allocated_size += block.size;
    if (info.active) segment.active_size += block.size;
    segment.requested_size += block.requested;
  }
  return segment;
}

// Keeps the figures that no hot path counts. They are read off the chunks when someone asks, so their peaks and totals
// cover those moments only. The peak of all reserved bytes is exact, since warmalloc keeps it.
class StatsReport {
 public:
  // `stats` comes in as the native allocator's, and so describes the private pools.
  void fill(caching::DeviceStats& stats, Gpu& gpu, const Pools& pools, const BlockCounters& blocks) {
    const Stats own = warmalloc::stats(gpu.index());
    Layout now = layout_of_pools(stats);
    for (const ChunkInfo& chunk : shared_chunks(gpu, pools)) add_chunk(now, chunk);
    // Pools with an allocator of their own hold memory that warmalloc knows nothing of.
    const std::int64_t foreign =
        std::max<std::int64_t>(stats.reserved_bytes[kAll].current - as_signed(pools.segment_bytes()), 0);
    now[reserved][kLarge] = as_signed(own.reserved) + foreign - now[reserved][kSmall];

    const std::lock_guard lock(mutex_);
    observe_peak(as_signed(own.max_reserved) + foreign);
    for (std::size_t figure = 0; figure < figure_count; ++figure) {
      now[figure][kAll] = now[figure][kSmall] + now[figure][kLarge];
      for (const std::size_t column : {kAll, kSmall, kLarge}) observe(sampled_[figure][column], now[figure][column]);
    }
    stats.allocation = blocks.count;
    stats.allocated_bytes = blocks.size;
    stats.requested_bytes = blocks.requested;
    stats.active = with_pending(blocks.count, now[pending]);
    stats.active_bytes = with_pending(blocks.size, now[pending_bytes]);
    stats.segment = sampled_[segments];
    stats.reserved_bytes = sampled_[reserved];
    stats.inactive_split = sampled_[holes];
    stats.inactive_split_bytes = sampled_[hole_bytes];
    stats.num_ooms = failures_;
    stats.num_alloc_retries = retries_;
    stats.num_sync_all_streams = as_signed(own.waits - at_reset_.waits);
    stats.num_device_alloc = as_signed(own.driver_calls - at_reset_.driver_calls);
    stats.num_device_free = sampled_[segments][kAll].freed;
  }

  void count_retry() {
    const std::lock_guard lock(mutex_);
    ++retries_;
  }

  void count_failure() {
    const std::lock_guard lock(mutex_);
    ++failures_;
  }

  // Both resets expect a fill just before.
  void reset_peaks() { reset(&Stat::reset_peak); }

  void reset_totals(c10::DeviceIndex device) {
    reset(&Stat::reset_accumulated);
    const std::lock_guard lock(mutex_);
    at_reset_ = warmalloc::stats(device);
    failures_ = retries_ = 0;
  }

 private:
  enum Figure { segments, reserved, holes, hole_bytes, pending, pending_bytes, figure_count };
  using Row = std::array<std::int64_t, std::tuple_size_v<StatArray>>;
  using Layout = std::array<Row, figure_count>;

  static std::int64_t as_signed(std::uint64_t value) { return static_cast<std::int64_t>(value); }

  static Layout layout_of_pools(const caching::DeviceStats& native) {
    Layout layout{};
    for (const std::size_t column : {kSmall, kLarge}) {
      layout[segments][column] = native.segment[column].current;
      layout[reserved][column] = native.reserved_bytes[column].current;
      layout[holes][column] = native.inactive_split[column].current;
      layout[hole_bytes][column] = native.inactive_split_bytes[column].current;
      layout[pending][column] = native.active[column].current - native.allocation[column].current;
      layout[pending_bytes][column] = native.active_bytes[column].current - native.allocated_bytes[column].current;
    }
    return layout;
  }

  static void add_chunk(Layout& layout, const ChunkInfo& chunk) {
    const auto add = [&](Figure count, Figure bytes, std::size_t column, std::size_t size) {
      layout[count][column] += 1;
      layout[bytes][column] += as_signed(size);
    };
    const std::size_t column = size_class(chunk);
    add(segments, reserved, column, chunk.size);
    for (const BlockInfo& block : chunk.blocks) {
      if (block.state == BlockState::pending) add(pending, pending_bytes, size_class(block.size), block.size);
      if (block.state == BlockState::free && chunk.blocks.size() > 1) add(holes, hole_bytes, column, block.size);
    }
  }

  static void observe(Stat& stat, std::int64_t value) {
    const std::int64_t change = value - stat.current;
    change > 0 ? stat.increase(change) : stat.decrease(-change);
  }

  // A peak that nobody saw is put down to the large blocks.
  void observe_peak(std::int64_t peak) {
    StatArray& bytes = sampled_[reserved];
    if (peak <= bytes[kAll].peak) return;
    observe(bytes[kAll], peak);
    observe(bytes[kLarge], peak - bytes[kSmall].current);
  }

  static StatArray with_pending(StatArray live, const Row& waiting) {
    for (const std::size_t column : {kAll, kSmall, kLarge}) {
      Stat& stat = live[column];
      stat.current += waiting[column];
      stat.freed = std::max<std::int64_t>(stat.freed - waiting[column], 0);
      stat.peak = std::max(stat.peak, stat.current);
    }
    return live;
  }

  void reset(void (Stat::*reset_one)()) {
    const std::lock_guard lock(mutex_);
    for (StatArray& figure : sampled_) {
      for (Stat& stat : figure) (stat.*reset_one)();
    }
  }

  std::mutex mutex_;
  std::array<StatArray, figure_count> sampled_;
  std::int64_t failures_ = 0;
  std::int64_t retries_ = 0;
  Stats at_reset_;
};

}  // namespace warmalloc::pytorch
