// The sizes of a model's weights.
#pragma once

#include <cstddef>

#include "absl/container/flat_hash_set.h"

namespace warmalloc::internal {

// Weights are what a job allocates before its first free. Gradients and optimizer state have the same sizes.
class WeightSizes {
 public:
  bool contains(std::size_t size) const { return sizes_.contains(size); }

  void note_request(std::size_t size, std::size_t live_before) {
    constexpr std::size_t kMostSizes = 1024;
    loading_ = loading_ && live_before == loaded_ && sizes_.size() < kMostSizes;
    if (!loading_) return;
    sizes_.insert(size);
    loaded_ += size;
  }

 private:
  absl::flat_hash_set<std::size_t> sizes_;
  std::size_t loaded_ = 0;
  bool loading_ = true;
};

}  // namespace warmalloc::internal
