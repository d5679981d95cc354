// What a GPU and its driver can do.
#pragma once

#include "device/cuda/driver.h"

namespace warmalloc::internal::cuda {

struct Capabilities {
  DeviceInfo info;
  CUmemAllocationProp device_page{};
  CUmemAllocationProp host_page{};
};

// A feature that cannot be asked about counts as missing.
DeviceStatus find_capabilities(const Driver& driver, int ordinal, Capabilities& capabilities);

// Whether the driver opens a page to the peer. A full card passes.
DeviceStatus try_peer(const Driver& driver, const Capabilities& capabilities, int peer);

}  // namespace warmalloc::internal::cuda
