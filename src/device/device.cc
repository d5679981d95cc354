// The optional part of Device.
#include "warmalloc/device.h"

namespace warmalloc {
namespace {

constexpr DeviceStatus kNoVirtualMemory{DeviceStatus::Code::unsupported, "the device has no virtual memory calls"};
constexpr DeviceStatus kNoPools{DeviceStatus::Code::unsupported, "the device has no stream-ordered pools"};
constexpr DeviceStatus kNoPeers{DeviceStatus::Code::unsupported, "the device has no peer access"};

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

}  // namespace warmalloc
