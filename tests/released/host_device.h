// A user's device for version 0.1. Its memory is the host's and its pages are files, so blocks hold real bytes.
// Work ends at once, and it has neither pools nor peers. For one thread.
#pragma once

#include <sys/mman.h>
#include <unistd.h>
#include <warmalloc/device.h>

#include <map>
#include <set>

class HostDevice final : public warmalloc::Device {
 public:
  using Status = warmalloc::DeviceStatus;
  static constexpr std::size_t kPage = std::size_t{2} << 20;
  static constexpr std::size_t kCapacity = 128 * kPage;

  explicit HostDevice(bool has_pages) : has_pages_(has_pages) {}

  std::size_t used() const { return used_; }
  bool has_everything_back() const { return used_ == 0 && addresses_ == 0 && fences_.empty() && mapped_.empty(); }
  int misuses() const { return misuses_; }

  warmalloc::DeviceInfo info() const override { return {"host", 0, kCapacity, has_pages_ ? kPage : 0, 0, false}; }

  Status available_memory(std::size_t& bytes) noexcept override {
    bytes = kCapacity - used_;
    return {};
  }

  Status allocate(std::size_t bytes, Address& address) noexcept override {
    if (bytes > kCapacity - used_) return kFull;
    address = reinterpret_cast<Address>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kAnonymous, -1, 0));
    chunks_[address] = bytes;
    used_ += bytes;
    return {};
  }

  Status free(Address address) noexcept override {
    const auto chunk = chunks_.extract(address);
    if (chunk.empty()) return demand(false);
    used_ -= chunk.mapped();
    return demand(munmap(pointer(address), chunk.mapped()) == 0);
  }

  Status inspect_stream(warmalloc::Stream stream, warmalloc::StreamInfo& info) noexcept override {
    info = {reinterpret_cast<std::uintptr_t>(stream) + 1, false, false};
    return {};
  }

  Status create_fence(Fence& fence) noexcept override {
    fence = Fence{++last_fence_};
    fences_.insert(fence);
    return {};
  }
  Status destroy_fence(Fence fence) noexcept override { return demand(fences_.erase(fence) == 1); }
  Status record_fence(Fence fence, warmalloc::Stream, std::uint64_t) noexcept override { return query_fence(fence); }
  Status query_fence(Fence fence) noexcept override { return demand(fences_.count(fence) == 1); }
  Status wait_fence(Fence fence, std::chrono::milliseconds) noexcept override { return query_fence(fence); }

  Status reserve_addresses(std::size_t bytes, Address& address) noexcept override {
    void* start = mmap(nullptr, bytes + kPage, PROT_NONE, kAnonymous, -1, 0);
    if (start == MAP_FAILED) return kFull;
    address = (reinterpret_cast<Address>(start) + kPage - 1) / kPage * kPage;
    addresses_ += bytes;
    return {};
  }

  Status free_addresses(Address address, std::size_t bytes) noexcept override {
    addresses_ -= bytes;
    return demand(munmap(pointer(address), bytes) == 0);
  }

  Status create_page(PageLocation location, Page& page) noexcept override {
    if (kPage > kCapacity - used_) return kFull;
    const int file = memfd_create("page", 0);
    page = static_cast<Page>(file);
    used_ += kPage;
    return demand(location == PageLocation::device && ftruncate(file, kPage) == 0);
  }

  Status destroy_page(Page page) noexcept override {
    used_ -= kPage;
    return demand(close(static_cast<int>(page)) == 0);
  }

  Status map_page(Address address, Page page) noexcept override {
    return demand(mapped_.insert(address).second && mmap(pointer(address), kPage, PROT_NONE, MAP_SHARED | MAP_FIXED,
                                                         static_cast<int>(page), 0) != MAP_FAILED);
  }

  Status grant_access(Address address, std::size_t bytes) noexcept override {
    for (std::size_t offset = 0; offset < bytes; offset += kPage) {
      if (mapped_.count(address + offset) == 0) return demand(false);
    }
    return demand(mprotect(pointer(address), bytes, PROT_READ | PROT_WRITE) == 0);
  }

  Status unmap_pages(Address address, std::size_t bytes) noexcept override {
    for (std::size_t offset = 0; offset < bytes; offset += kPage) {
      if (mapped_.erase(address + offset) == 0) return demand(false);
    }
    return demand(mmap(pointer(address), bytes, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0) != MAP_FAILED);
  }

 private:
  static constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  static constexpr Status kFull{Status::Code::out_of_memory, "full"};

  static void* pointer(Address address) { return reinterpret_cast<void*>(address); }

  Status demand(bool condition) {
    if (condition) return {};
    ++misuses_;
    return {Status::Code::failed, "misuse"};
  }

  bool has_pages_;
  std::size_t used_ = 0;
  std::size_t addresses_ = 0;
  std::uintptr_t last_fence_ = 0;
  int misuses_ = 0;
  std::map<Address, std::size_t> chunks_;
  std::set<Address> mapped_;
  std::set<Fence> fences_;
};
