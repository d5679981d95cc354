#include "device/cuda/driver.h"

#include "absl/strings/str_cat.h"
#include "warmalloc/errors.h"

namespace warmalloc::internal::cuda {
namespace {

// Leaves `function` null if the driver lacks it.
template <class Function>
DeviceStatus look_up(const char* name, Function*& function) {
  void* found = nullptr;
#if CUDART_VERSION >= 13000
  constexpr unsigned kSignaturesOfCuda12 = 12000;
  const DeviceStatus status =
      to_status(cudaGetDriverEntryPointByVersion(name, &found, kSignaturesOfCuda12, cudaEnableDefault, nullptr));
#else
  // The versioned call came in 12.5, and the program may bring an older runtime than the one we were built with.
  const DeviceStatus status = to_status(cudaGetDriverEntryPoint(name, &found, cudaEnableDefault, nullptr));
#endif
  if (status.ok()) function = reinterpret_cast<Function*>(found);
  return status;
}

template <class Function>
void find(const char* name, Function*& function) {
  const DeviceStatus status = look_up(name, function);
  if (function != nullptr) return;
  throw Error(ErrorCode::no_device,
              absl::StrCat("cannot find ", name, " in the CUDA driver", status.ok() ? "" : ": ", status.message));
}

}  // namespace

Driver Driver::load() {
  Driver driver;
  find("cuDeviceGet", driver.get_device);
  find("cuDeviceGetAttribute", driver.get_attribute);
  find("cuDeviceGetName", driver.get_name);
  find("cuDeviceTotalMem", driver.get_total_memory);
  find("cuDevicePrimaryCtxRetain", driver.retain_primary_context);
  find("cuCtxGetCurrent", driver.get_context);
  find("cuCtxSetCurrent", driver.set_context);
  find("cuStreamGetCtx", driver.get_stream_context);
  find("cuEventQuery", driver.query_event);
  find("cuMemGetAllocationGranularity", driver.get_granularity);
  find("cuMemAddressReserve", driver.reserve_addresses);
  find("cuMemAddressFree", driver.free_addresses);
  find("cuMemCreate", driver.create);
  find("cuMemRelease", driver.release);
  find("cuMemMap", driver.map);
  find("cuMemSetAccess", driver.set_access);
  find("cuMemUnmap", driver.unmap);
  static_cast<void>(look_up("cuMemExportToShareableHandle", driver.export_handle));
  static_cast<void>(look_up("cuMemImportFromShareableHandle", driver.import_handle));
  return driver;
}

DeviceStatus describe_failure(cudaError_t error) noexcept {
  using Code = DeviceStatus::Code;
  switch (error) {
    case cudaErrorMemoryAllocation: return {Code::out_of_memory, "out of memory"};
    case cudaErrorNotReady: return {Code::not_ready, "the fence has not completed"};
    case cudaErrorCudartUnloading: return {Code::shut_down, "the driver is shutting down"};
    case cudaErrorNotSupported: return {Code::unsupported, cudaGetErrorString(error)};
    default: return {Code::failed, cudaGetErrorString(error)};
  }
}

}  // namespace warmalloc::internal::cuda
