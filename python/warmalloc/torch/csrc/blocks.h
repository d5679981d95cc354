// The blocks that PyTorch holds, and their counters. Other users of the same allocator are not counted here.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "versions.h"

namespace warmalloc::pytorch {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using Context = std::shared_ptr<c10::GatheredContext>;

inline constexpr c10::MempoolId_t kNoPool{0, 0};

// PyTorch reports each figure for all blocks, for those up to 1 MiB, and for the larger ones.
inline constexpr auto kAll = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
inline constexpr auto kSmall = static_cast<std::size_t>(c10::CachingAllocator::StatType::SMALL_POOL);
inline constexpr auto kLarge = static_cast<std::size_t>(c10::CachingAllocator::StatType::LARGE_POOL);

inline std::size_t size_class(std::size_t bytes) {
  return bytes <= c10::CachingAllocator::kSmallSize ? kSmall : kLarge;
}

class Pool;

struct Block {
  c10::DeviceIndex device = 0;
  cudaStream_t stream = nullptr;
  std::size_t requested = 0;
  std::size_t size = 0;
  std::shared_ptr<Pool> pool = nullptr;           // Null outside the private pools.
  Context context = nullptr;                      // The stack that allocated it, while history is recorded.
  std::vector<c10::cuda::CUDAStream> users = {};  // Those streams of record_stream that the allocator was not told of.
};

struct BlockCounters {
  StatArray count;
  StatArray size;
  StatArray requested;
};

class BlockTable {
 public:
  using Map = ska::flat_hash_map<void*, Block>;

  void set_device_count(std::size_t count) {
    const std::lock_guard lock(mutex_);
    counters_.resize(count);
  }

  void add(void* pointer, Block block) {
    const std::lock_guard lock(mutex_);
    count(block, &Stat::increase);
    blocks_.emplace(pointer, std::move(block));
  }

  std::optional<Block> remove(void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(pointer);
    if (found == blocks_.end()) return std::nullopt;
    std::optional<Block> block = std::move(found->second);
    blocks_.erase(found);
    count(*block, &Stat::decrease);
    return block;
  }

  std::optional<Block> find(const void* pointer) const {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(const_cast<void*>(pointer));
    return found == blocks_.end() ? std::nullopt : std::optional(found->second);
  }

  Block at(const void* pointer) const {
    std::optional<Block> block = find(pointer);
    TORCH_CHECK(block.has_value(), "invalid device pointer: ", pointer);
    return std::move(*block);
  }

  void add_user(void* pointer, c10::cuda::CUDAStream stream) {
    const std::lock_guard lock(mutex_);
    std::vector<c10::cuda::CUDAStream>& users = blocks_.at(pointer).users;
    if (std::find(users.begin(), users.end(), stream) == users.end()) users.push_back(stream);
  }

  Map members_of(const Pool& pool) const {
    const std::lock_guard lock(mutex_);
    Map members;
    for (const auto& [pointer, block] : blocks_) {
      if (block.pool.get() == &pool) members.emplace(pointer, block);
    }
    return members;
  }

  // Of the device's blocks that have one.
  std::vector<std::pair<void*, Context>> contexts(c10::DeviceIndex device) const {
    const std::lock_guard lock(mutex_);
    std::vector<std::pair<void*, Context>> found;
    for (const auto& [pointer, block] : blocks_) {
      if (block.device == device && block.context != nullptr) found.emplace_back(pointer, block.context);
    }
    return found;
  }

  BlockCounters counters(c10::DeviceIndex device) const {
    const std::lock_guard lock(mutex_);
    return counters_[device];
  }

  std::size_t allocated(c10::DeviceIndex device) const { return counters(device).size[kAll].current; }

  void reset(c10::DeviceIndex device, void (Stat::*reset_one)()) {
    const std::lock_guard lock(mutex_);
    BlockCounters& counters = counters_[device];
    for (StatArray* figure : {&counters.count, &counters.size, &counters.requested}) {
      for (Stat& stat : *figure) (stat.*reset_one)();
    }
  }

 private:
  void count(const Block& block, void (Stat::*change)(std::size_t)) {
    BlockCounters& counters = counters_[block.device];
    for (const std::size_t column : {kAll, size_class(block.size)}) {
      (counters.count[column].*change)(1);
      (counters.size[column].*change)(block.size);
      (counters.requested[column].*change)(block.requested);
    }
  }

  mutable std::mutex mutex_;
  Map blocks_;
  std::vector<BlockCounters> counters_;
};

}  // namespace warmalloc::pytorch
