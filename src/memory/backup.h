// A copy of device memory in pinned host memory.
#pragma once

#include <cstddef>
#include <vector>

#include "memory/driver.h"

namespace warmalloc::internal {

// Its calls are slow, so use it, and destroy it, without the allocator's lock.
class Backup {
 public:
  // The pieces ascend, and each lies in one reservation of addresses.
  Backup(Driver& driver, std::vector<Range> pieces);
  ~Backup();
  Backup(const Backup&) = delete;
  Backup& operator=(const Backup&) = delete;

  std::size_t size() const { return size_; }
  DeviceStatus allocate() noexcept;
  DeviceStatus save() noexcept;
  // Copies back what lies in `wanted`, which ascends.
  DeviceStatus restore(const std::vector<Range>& wanted) const noexcept;

 private:
  Driver& driver_;
  std::vector<Range> pieces_;  // They follow each other in the host's memory.
  std::size_t size_ = 0;
  void* host_ = nullptr;
};

}  // namespace warmalloc::internal
