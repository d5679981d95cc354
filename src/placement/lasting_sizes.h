// The sizes of the blocks that stay, such as weights.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "placement/history.h"

namespace warmalloc::internal {

class LastingSizes {
 public:
  bool contains(std::size_t size) const { return sizes_.contains(size); }

  // A block counts once it has lived through a whole cycle, or if it came before the job's first free.
  void update(const History& history, std::uint64_t cycle) {
    for (; loading_ && loaded_until_ < history.end(); ++loaded_until_) {
      const History::Request& request = history[loaded_until_];
      loading_ =
          request.lifetime == 0 && request.live_before == std::exchange(loaded_bytes_, loaded_bytes_ + request.size);
      if (loading_) add(request.size);
    }
    if (std::exchange(cycle_, cycle) == cycle) return;
    for (std::uint64_t serial = std::max(checked_until_, history.begin()); serial < cycle_start_; ++serial) {
      if (history[serial].lifetime == 0) add(history[serial].size);
    }
    checked_until_ = std::exchange(cycle_start_, history.end());
  }

 private:
  void add(std::size_t size) {
    constexpr std::size_t kMaxSizes = 1024;
    if (sizes_.size() < kMaxSizes) sizes_.insert(size);
  }

  absl::flat_hash_set<std::size_t> sizes_;
  bool loading_ = true;
  std::size_t loaded_bytes_ = 0;
  std::uint64_t cycle_ = 0;
  // Serial numbers of requests.
  std::uint64_t loaded_until_ = 0;
  std::uint64_t checked_until_ = 0;
  std::uint64_t cycle_start_ = 0;
};

}  // namespace warmalloc::internal
