// Tells whether blocks pile up from step to step.
//
// Live memory rises and falls like the teeth of a saw, whether or not the shapes repeat, and a step ends in each
// valley. Blocks pile up if some are left over from every step, and the valleys rise with them.
#pragma once

#include <cstddef>
#include <span>
#include <unordered_map>
#include <vector>

#include "explain/survey.h"
#include "warmalloc/explanation.h"

namespace warmalloc::internal {

class GrowthFinder {
 public:
  explicit GrowthFinder(const RequestLog& log);

  Growth growth_of(std::span<const BlockInfo> live_blocks) const;

  struct Valley {
    std::size_t request = 0;  // The first one after it.
    std::size_t live = 0;
    std::size_t fall = 0;  // From the peak before it.
  };

 private:
  std::vector<Valley> valleys_;
  std::unordered_map<Address, std::size_t> tooth_of_;  // Tooth i ends in valley i.
};

}  // namespace warmalloc::internal
