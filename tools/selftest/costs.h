// What calls cost the host, on an idle GPU.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "warmalloc/device.h"
#include "warmalloc/types.h"

namespace warmalloc::selftest {

struct Cost {
  std::string name;
  double microseconds = 0;
};

// The median of single calls, on one page where a size is needed. Throws if a call fails.
std::vector<Cost> measure_driver_calls(Device& device);

// The mean of an allocation and its free, in a repeating step on the default stream. cudaMalloc comes first.
std::vector<Cost> measure_allocators(const std::shared_ptr<Device>& device, std::span<const Strategy> strategies);

}  // namespace warmalloc::selftest
