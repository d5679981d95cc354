// Driver calls that may block, handed up to the allocator so that they run unlocked.
#pragma once

#include <memory>
#include <vector>

#include "warmalloc/device.h"

namespace warmalloc::internal {

// Whoever makes a chore first detaches the memory that it concerns, so no other thread can meet that memory.
class Chore {
 public:
  virtual ~Chore() = default;

  // Unlocked. Touches nothing but the device and the chore itself.
  virtual DeviceStatus run(Device& device) noexcept = 0;
  // Locked. Books the result, or puts the memory back as it was.
  virtual void settle(bool succeeded) noexcept = 0;
};

using Chores = std::vector<std::unique_ptr<Chore>>;

}  // namespace warmalloc::internal
