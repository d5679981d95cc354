// A block that frees itself.
#pragma once

#include <cstddef>
#include <utility>

#include "warmalloc/allocator.h"
#include "warmalloc/types.h"

namespace warmalloc {

// The allocator must outlive it.
class Buffer {
 public:
  Buffer() = default;
  Buffer(Allocator& allocator, std::size_t bytes, Stream stream = nullptr)
      : allocator_(&allocator), data_(allocator.allocate(bytes, stream)), size_(bytes) {}

  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer(std::move(other)).swap(*this);
    return *this;
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { reset(); }

  void* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }

  void record_stream(Stream stream) const {
    if (data_ != nullptr) allocator_->record_stream(data_, stream);
  }

  void reset() noexcept {
    if (data_ != nullptr) allocator_->deallocate(release());
  }

  // The caller now has to free the block.
  [[nodiscard]] void* release() noexcept {
    size_ = 0;
    return std::exchange(data_, nullptr);
  }

  void swap(Buffer& other) noexcept {
    std::swap(allocator_, other.allocator_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

 private:
  Allocator* allocator_ = nullptr;
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace warmalloc
