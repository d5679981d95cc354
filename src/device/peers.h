// Access for peers that a library enables by itself, which reaches only what came from cudaMalloc.
#pragma once

#include "warmalloc/device.h"

namespace warmalloc::internal {

// As Device::enable_peer, but leaves cudaDeviceEnablePeerAccess to the library, whose own call would fail after ours.
// `unsupported` unless this is the CUDA device and the peer has a direct path to it.
DeviceStatus open_pages_and_pools(Device& device, int peer) noexcept;

}  // namespace warmalloc::internal
