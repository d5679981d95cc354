// What an allocator needs from a device. Implement it to run warmalloc on other hardware.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "warmalloc/export.h"
#include "warmalloc/types.h"

namespace warmalloc {

struct [[nodiscard]] DeviceStatus {
  enum class Code {
    ok,
    out_of_memory,
    not_ready,  // The fence has not completed.
    capturing,  // The stream is being captured into a graph, so nothing was recorded.
    unsupported,
    shut_down,  // The driver is gone, as at process exit. No further call is made.
    failed,
  };

  Code code = Code::ok;
  const char* message = "";  // Must outlive the device.

  bool ok() const noexcept { return code == Code::ok; }
};

struct DeviceInfo {
  std::string name;
  int ordinal = 0;
  std::size_t total_memory = 0;
  std::size_t page_size = 0;         // A power of two; 0 if the device has no virtual memory calls.
  std::size_t pool_granularity = 0;  // The step in which stream-ordered pools grow; 0 if it has none.
  bool has_host_pages = false;
  bool is_simulated = false;  // Its calls take no real time, so statistics price them instead.
};

struct StreamInfo {
  std::uint64_t id = 0;  // Unlike the handle, never reused. May be left 0 while capturing.
  bool capturing = false;
  bool per_thread = false;  // The handle names another stream in each thread.
};

// Every method may be called from any thread, concurrently, and while another thread captures a graph.
// A call that fails changes nothing. wait_fence, free and unmap_pages may block on the device's work; any other call
// that does holds up the allocator's other threads.
class WARMALLOC_API Device {
 public:
  using Address = std::uintptr_t;
  enum class Fence : std::uintptr_t {};
  enum class Page : std::uint64_t {};
  enum class Pool : std::uintptr_t {};
  enum class PageLocation { device, host };
  using ChunkHandle = std::array<unsigned char, 64>;

  static constexpr std::chrono::milliseconds kForever = std::chrono::milliseconds::max();

  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device();

  virtual DeviceInfo info() const = 0;
  virtual DeviceStatus available_memory(std::size_t& bytes) noexcept = 0;

  // Chunks. An address is aligned to 256 bytes, and to 512 if every size is a multiple of that.
  virtual DeviceStatus allocate(std::size_t bytes, Address& address) noexcept = 0;
  virtual DeviceStatus free(Address address) noexcept = 0;

  // Streams and fences. A fence completes once the work queued before its latest record has.
  virtual DeviceStatus inspect_stream(Stream stream, StreamInfo& info) noexcept = 0;
  virtual DeviceStatus create_fence(Fence& fence) noexcept = 0;
  virtual DeviceStatus destroy_fence(Fence fence) noexcept = 0;
  // `stream_id` is what inspect_stream gave, or 0. It tells apart streams that share a handle, as threads' default
  // streams do.
  virtual DeviceStatus record_fence(Fence fence, Stream stream, std::uint64_t stream_id) noexcept = 0;
  virtual DeviceStatus query_fence(Fence fence) noexcept = 0;
  virtual DeviceStatus wait_fence(Fence fence, std::chrono::milliseconds timeout) noexcept = 0;

  // The rest is optional, and answers `unsupported` unless overridden.

  // Virtual memory, for `planned`. Addresses and sizes are multiples of the page size.
  virtual DeviceStatus reserve_addresses(std::size_t bytes, Address& address) noexcept;
  virtual DeviceStatus free_addresses(Address address, std::size_t bytes) noexcept;
  virtual DeviceStatus create_page(PageLocation location, Page& page) noexcept;
  virtual DeviceStatus destroy_page(Page page) noexcept;
  virtual DeviceStatus map_page(Address address, Page page) noexcept;
  // Opens a run of mapped pages to this device and to every enabled peer.
  virtual DeviceStatus grant_access(Address address, std::size_t bytes) noexcept;
  virtual DeviceStatus unmap_pages(Address address, std::size_t bytes) noexcept;

  // Stream-ordered pools, for `cuda_malloc_async`. A pool keeps what it has until it is trimmed.
  // `max_bytes` of 0 means no cap.
  virtual DeviceStatus create_pool(std::size_t max_bytes, Pool& pool) noexcept;
  virtual DeviceStatus destroy_pool(Pool pool) noexcept;
  virtual DeviceStatus pool_allocate(Pool pool, std::size_t bytes, Stream stream, Address& address) noexcept;
  // `stream_id` is as for record_fence.
  virtual DeviceStatus pool_free(Address address, Stream stream, std::uint64_t stream_id) noexcept;
  virtual DeviceStatus pool_trim(Pool pool, std::size_t keep_bytes) noexcept;
  virtual DeviceStatus pool_reserved(Pool pool, std::size_t& bytes) noexcept;

  // Lets device `peer` reach this one's chunks and pools, and the pages of every later grant_access.
  virtual DeviceStatus enable_peer(int peer) noexcept;

  // An extent is one physical handle of any whole number of pages. It is mapped and unmapped whole, and destroyed as a
  // page is. Without these two, `planned` makes do with single pages, at many times the calls.
  virtual DeviceStatus create_extent(PageLocation location, std::size_t bytes, Page& extent) noexcept;
  virtual DeviceStatus map_extent(Address address, std::size_t bytes, Page extent) noexcept;

  // Holds back the work queued on `stream` from now on until the fence's latest record has completed. The host goes on,
  // and may record the fence again at once. Without it, the host waits instead.
  virtual DeviceStatus stream_wait_fence(Stream stream, Fence fence) noexcept;

  // For sleep. `synchronize` waits for every stream, and a copy has finished when its call returns.
  virtual DeviceStatus synchronize() noexcept;
  virtual DeviceStatus allocate_pinned(std::size_t bytes, void*& host) noexcept;
  virtual DeviceStatus free_pinned(void* host) noexcept;
  virtual DeviceStatus copy_to_host(void* host, Address address, std::size_t bytes) noexcept;
  virtual DeviceStatus copy_from_host(Address address, const void* host, std::size_t bytes) noexcept;

  // For sharing a page or an extent with another process. The caller owns the file descriptor in both cases. An
  // imported extent is mapped and destroyed like any other, and its memory lasts until every process has done that.
  virtual DeviceStatus export_extent(Page extent, int& descriptor) noexcept;
  virtual DeviceStatus import_extent(int descriptor, Page& extent) noexcept;
  // The same for a chunk, which the other process gets at an address of the device's choosing.
  virtual DeviceStatus export_chunk(Address chunk, ChunkHandle& handle) noexcept;
  virtual DeviceStatus import_chunk(const ChunkHandle& handle, Address& chunk) noexcept;
  virtual DeviceStatus close_chunk(Address chunk) noexcept;
};

// Throws Error(no_device) if there is no such GPU, no driver, or the library was built without CUDA.
WARMALLOC_API std::shared_ptr<Device> open_cuda_device(int ordinal);

// Creates no context. Throws Error(no_device) if there is no driver, or the library was built without CUDA.
WARMALLOC_API int cuda_device_count();

}  // namespace warmalloc
