// The optional part of Device.
#include "warmalloc/device.h"

namespace warmalloc {
namespace {

constexpr DeviceStatus kNoVirtualMemory{DeviceStatus::Code::unsupported, "the device has no virtual memory calls"};
constexpr DeviceStatus kNoPools{DeviceStatus::Code::unsupported, "the device has no stream-ordered pools"};
constexpr DeviceStatus kNoPeers{DeviceStatus::Code::unsupported, "the device has no peer access"};
constexpr DeviceStatus kNoExtents{DeviceStatus::Code::unsupported, "the device has only single pages"};
constexpr DeviceStatus kNoStreamWaits{DeviceStatus::Code::unsupported, "the device's streams cannot wait for a fence"};
constexpr DeviceStatus kNoCopies{DeviceStatus::Code::unsupported, "the device cannot save its memory on the host"};
constexpr DeviceStatus kNoExport{DeviceStatus::Code::unsupported, "the device cannot share memory between processes"};

}  // namespace

Device::~Device() = default;

DeviceStatus Device::reserve_addresses(std::size_t, Address&) noexcept { return kNoVirtualMemory; }
DeviceStatus Device::free_addresses(Address, std::size_t) noexcept { return kNoVirtualMemory; }
DeviceStatus Device::create_page(PageLocation, Page&) noexcept { return kNoVirtualMemory; }
DeviceStatus Device::destroy_page(Page) noexcept { return kNoVirtualMemory; }
DeviceStatus Device::map_page(Address, Page) noexcept { return kNoVirtualMemory; }
DeviceStatus Device::grant_access(Address, std::size_t) noexcept { return kNoVirtualMemory; }
DeviceStatus Device::unmap_pages(Address, std::size_t) noexcept { return kNoVirtualMemory; }

DeviceStatus Device::create_pool(std::size_t, Pool&) noexcept { return kNoPools; }
DeviceStatus Device::destroy_pool(Pool) noexcept { return kNoPools; }
DeviceStatus Device::pool_allocate(Pool, std::size_t, Stream, Address&) noexcept { return kNoPools; }
DeviceStatus Device::pool_free(Address, Stream, std::uint64_t) noexcept { return kNoPools; }
DeviceStatus Device::pool_trim(Pool, std::size_t) noexcept { return kNoPools; }
DeviceStatus Device::pool_reserved(Pool, std::size_t&) noexcept { return kNoPools; }

DeviceStatus Device::enable_peer(int) noexcept { return kNoPeers; }

DeviceStatus Device::create_extent(PageLocation, std::size_t, Page&) noexcept { return kNoExtents; }
DeviceStatus Device::map_extent(Address, std::size_t, Page) noexcept { return kNoExtents; }

DeviceStatus Device::stream_wait_fence(Stream, Fence) noexcept { return kNoStreamWaits; }

DeviceStatus Device::synchronize() noexcept { return kNoCopies; }
DeviceStatus Device::allocate_pinned(std::size_t, void*&) noexcept { return kNoCopies; }
DeviceStatus Device::free_pinned(void*) noexcept { return kNoCopies; }
DeviceStatus Device::copy_to_host(void*, Address, std::size_t) noexcept { return kNoCopies; }
DeviceStatus Device::copy_from_host(Address, const void*, std::size_t) noexcept { return kNoCopies; }

DeviceStatus Device::export_extent(Page, int&) noexcept { return kNoExport; }
DeviceStatus Device::import_extent(int, Page&) noexcept { return kNoExport; }
DeviceStatus Device::export_chunk(Address, ChunkHandle&) noexcept { return kNoExport; }
DeviceStatus Device::import_chunk(const ChunkHandle&, Address&) noexcept { return kNoExport; }
DeviceStatus Device::close_chunk(Address) noexcept { return kNoExport; }

}  // namespace warmalloc
