// One device's figures, in the terms of torch.cuda.memory_stats.
//
// Blocks and bytes are counted as they change. Segments and holes are read off the layout when somebody asks, so their
// peaks and totals cover those moments only.
#pragma once

#include <warmalloc/process.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>

#include "blocks.h"
#include "gpu.h"
#include "layout.h"
#include "pools.h"
#include "versions.h"

namespace warmalloc::pytorch {

class Statistics {
 public:
  Statistics(Gpu& gpu, Pools& pools, BlockTable& blocks) : gpu_(gpu), pools_(pools), blocks_(blocks) {}

  caching::DeviceStats read() {
    const std::lock_guard lock(mutex_);
    const BlockCounters blocks = blocks_.counters(gpu_.index());
    const Stats own = sample();
    caching::DeviceStats result;
    result.allocation = blocks.count;
    result.allocated_bytes = blocks.size;
    result.requested_bytes = blocks.requested;
    result.active = with_pending(blocks.count, layout_[pending]);
    result.active_bytes = with_pending(blocks.size, layout_[pending_bytes]);
    result.segment = sampled_[segments];
    result.reserved_bytes = sampled_[reserved];
    result.inactive_split = sampled_[holes];
    result.inactive_split_bytes = sampled_[hole_bytes];
    set_reserved_by_pool(result, by_pool_);
    result.num_ooms = failures_;
    result.num_alloc_retries = as_signed(own.recoveries - at_reset_.recoveries);
    result.num_sync_all_streams = as_signed(own.waits - at_reset_.waits);
    result.num_device_alloc = as_signed(own.driver_calls - at_reset_.driver_calls);
    result.num_device_free = sampled_[segments][kAll].freed;
    result.max_split_size = -1;  // PyTorch's word for no maximum.
    return result;
  }

  // Call it before memory is given back, which takes longer than reading the layout does.
  void refresh() {
    const std::lock_guard lock(mutex_);
    if (gpu_.quota().outside() > 0) sample();  // The allocator's peak leaves such memory out.
    credit_ = kAlways;
  }

  void count_failure() {
    const std::lock_guard lock(mutex_);
    ++failures_;
  }

  void reset_peaks() {
    const std::lock_guard lock(mutex_);
    reset(&Stat::reset_peak);
    reset_peak_stats(gpu_.index());
  }

  void reset_totals() {
    const std::lock_guard lock(mutex_);
    reset(&Stat::reset_accumulated);
    at_reset_ = stats(gpu_.index());
    failures_ = 0;
  }

 private:
  enum Figure { segments, reserved, holes, hole_bytes, pending, pending_bytes, figure_count };
  using Row = std::array<std::int64_t, std::tuple_size_v<StatArray>>;

  // memory_allocated() asks for every figure, and must not slow down with the number of tensors. So each query pays
  // for this many blocks, which take about as long as PyTorch's dictionary does, and the layout is read once paid for.
  static constexpr std::uint64_t kBlocksPerQuery = 2048;
  static constexpr std::uint64_t kAlways = std::uint64_t{1} << 62;

  static std::int64_t as_signed(std::uint64_t value) { return static_cast<std::int64_t>(value); }

  Stats sample() {
    Stats own = stats(gpu_.index());
    credit_ += kBlocksPerQuery;
    if (std::exchange(asleep_, own.asleep) != own.asleep) credit_ = kAlways;  // No old layout is near the truth.
    const auto tensors = static_cast<std::uint64_t>(blocks_.counters(gpu_.index()).count[kAll].current);
    if (credit_ >= std::max(tensors, own.allocations - own.frees)) read_layout();

    layout_[reserved][kLarge] = as_signed(own.reserved + gpu_.quota().outside()) - layout_[reserved][kSmall];
    observe_peak(as_signed(own.max_reserved));
    for (std::size_t figure = 0; figure < figure_count; ++figure) observe(sampled_[figure], layout_[figure]);
    return own;
  }

  void read_layout() {
    credit_ = 0;
    layout_ = {};
    const auto add = [&](Figure count, Figure bytes, std::size_t column, std::size_t size) {
      layout_[count][column] += 1;
      layout_[bytes][column] += as_signed(size);
    };
    std::map<c10::MempoolId_t, Row> by_pool;
    for (const auto& [pool, figures] : by_pool_) by_pool[pool] = {};
    for (const caching::SegmentInfo& segment : all_segments(gpu_, pools_)) {
      const std::size_t column = segment.is_large ? kLarge : kSmall;
      add(segments, reserved, column, segment.total_size);
      if (segment.owner_private_pool_id != kNoPool) {
        by_pool[segment.owner_private_pool_id][column] += as_signed(segment.total_size);
      }
      for (const caching::BlockInfo& block : segment.blocks) {
        if (block.active && !block.allocated) add(pending, pending_bytes, size_class(block.size), block.size);
        if (!block.active && segment.blocks.size() > 1) add(holes, hole_bytes, column, block.size);
      }
    }
    for (auto& [pool, row] : by_pool) observe(by_pool_[pool], row);
  }

  static void observe(Stat& stat, std::int64_t value) {
    const std::int64_t change = value - stat.current;
    change > 0 ? stat.increase(change) : stat.decrease(-change);
  }

  static void observe(StatArray& figure, Row& row) {
    row[kAll] = row[kSmall] + row[kLarge];
    for (const std::size_t column : {kAll, kSmall, kLarge}) observe(figure[column], row[column]);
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
    sample();
    blocks_.reset(gpu_.index(), reset_one);
    const auto reset_all = [&](StatArray& figure) {
      for (Stat& stat : figure) (stat.*reset_one)();
    };
    for (StatArray& figure : sampled_) reset_all(figure);
    for (auto& [pool, figure] : by_pool_) reset_all(figure);
    // Or every graph that was ever captured would lengthen each query.
    std::erase_if(by_pool_, [](const auto& entry) { return entry.second[kAll].peak == 0; });
  }

  Gpu& gpu_;
  Pools& pools_;
  BlockTable& blocks_;

  std::mutex mutex_;  // It guards the rest.
  std::uint64_t credit_ = kAlways;
  std::size_t asleep_ = 0;
  std::array<Row, figure_count> layout_ = {};
  std::array<StatArray, figure_count> sampled_;
  std::map<c10::MempoolId_t, StatArray> by_pool_;
  std::int64_t failures_ = 0;
  Stats at_reset_;
};

}  // namespace warmalloc::pytorch
