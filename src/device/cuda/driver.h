// The driver's functions, found through the runtime so that nothing links libcuda, and what their results mean.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "warmalloc/device.h"

namespace warmalloc::internal::cuda {

struct Driver {
  // Throws Error(no_device) if the driver lacks a function, but for the last two, which are then null.
  static Driver load();

  decltype(&cuDeviceGet) get_device = nullptr;
  decltype(&cuDeviceGetAttribute) get_attribute = nullptr;
  decltype(&cuDeviceGetName) get_name = nullptr;
  decltype(&cuDeviceTotalMem) get_total_memory = nullptr;
  decltype(&cuDevicePrimaryCtxRetain) retain_primary_context = nullptr;
  decltype(&cuCtxGetCurrent) get_context = nullptr;
  decltype(&cuCtxSetCurrent) set_context = nullptr;
  // The lookup gives the version with the third parameter from CUDA 12.5 on. The older one ignores it.
  CUresult (*get_stream_context)(CUstream stream, CUcontext* context, void** green_context) = nullptr;
  decltype(&cuEventQuery) query_event = nullptr;
  decltype(&cuMemGetAllocationGranularity) get_granularity = nullptr;
  decltype(&cuMemAddressReserve) reserve_addresses = nullptr;
  decltype(&cuMemAddressFree) free_addresses = nullptr;
  decltype(&cuMemCreate) create = nullptr;
  decltype(&cuMemRelease) release = nullptr;
  decltype(&cuMemMap) map = nullptr;
  decltype(&cuMemSetAccess) set_access = nullptr;
  decltype(&cuMemUnmap) unmap = nullptr;
  decltype(&cuMemExportToShareableHandle) export_handle = nullptr;
  decltype(&cuMemImportFromShareableHandle) import_handle = nullptr;
};

inline constexpr CUmemAllocationHandleType kFileDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

inline CUmemAccessDesc page_access(int ordinal) {
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = ordinal;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return access;
}

// The runtime and the driver give the same numbers the same meaning.
DeviceStatus describe_failure(cudaError_t error) noexcept;

inline DeviceStatus to_status(DeviceStatus status) noexcept { return status; }

inline DeviceStatus to_status(CUresult result) noexcept {
  return result == CUDA_SUCCESS ? DeviceStatus{} : describe_failure(static_cast<cudaError_t>(result));
}

// Also clears a failure from the thread's last error, where the program's next check would take it for its own.
inline DeviceStatus to_status(cudaError_t error) noexcept {
  if (error == cudaSuccess) return {};
  if (error != cudaErrorCudartUnloading) cudaGetLastError();
  return describe_failure(error);
}

}  // namespace warmalloc::internal::cuda
