// What the library throws.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#include "warmalloc/export.h"
#include "warmalloc/types.h"

namespace warmalloc {

// The C interface returns the same numbers.
enum class ErrorCode {
  ok = 0,
  out_of_memory = 1,
  invalid_argument = 2,
  invalid_pointer = 3,
  invalid_option = 4,
  no_device = 5,
  device_failure = 6,
  unsupported = 7,
  invalid_trace = 8,
  asleep = 9,
};

// Any failure but running out of memory.
class WARMALLOC_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message);
  ~Error() override;

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

// A request that could not be met. The allocator stays usable.
class WARMALLOC_API OutOfMemory : public std::bad_alloc {
 public:
  enum class Cause {
    device,
    limit,
    headroom,
    host,  // It lacks the pinned memory for a sleep.
  };

  // Sizes are in bytes, as they stood once recovery had been tried.
  struct Details {
    int device = 0;
    Cause cause = Cause::device;
    std::size_t request = 0;
    std::size_t allocated = 0;
    std::size_t reserved = 0;
    std::size_t pending = 0;
    std::size_t largest_free_block = 0;
    std::size_t limit = 0;
    std::size_t device_free = 0;
    std::size_t device_total = 0;
    Stream stream = nullptr;       // The request's.
    bool lacks_addresses = false;  // The device had no more virtual addresses, whatever memory it had.
  };

  OutOfMemory(const Details& details, const std::string& message);
  ~OutOfMemory() override;

  const char* what() const noexcept override { return message_->c_str(); }
  const Details& details() const noexcept { return details_; }

 private:
  Details details_;
  std::shared_ptr<const std::string> message_;  // Shared, so that copying the exception cannot throw.
};

}  // namespace warmalloc
