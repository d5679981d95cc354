// The settings, and the GPU that they describe.
#include "hardware.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace nullgpu {
namespace {

constexpr int kHostNumaPagesSupported = 141;  // Older headers lack its name.

double setting(const char* name, double fallback, double highest) {
  const char* text = std::getenv(name);
  if (!text || !*text) return fallback;
  char* end = nullptr;
  const double value = std::strtod(text, &end);
  if (*end || !(value >= 0 && value <= highest)) {
    std::fprintf(stderr, "nullgpu: %s=%s is not a number from 0 to %.0f\n", name, text, highest);
    _exit(2);
  }
  return value;
}

struct ErrorDescription {
  int code;
  const char* name;
  const char* text;
};

const ErrorDescription& describe(int error) {
  static const ErrorDescription known[] = {
      {0, "cudaSuccess", "no error"},
      {1, "cudaErrorInvalidValue", "invalid argument"},
      {2, "cudaErrorMemoryAllocation", "out of memory"},
      {4, "cudaErrorCudartUnloading", "driver shutting down"},
      {100, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
      {101, "cudaErrorInvalidDevice", "invalid device ordinal"},
      {201, "cudaErrorDeviceUninitialized", "invalid device context"},
      {304, "cudaErrorOperatingSystem", "OS call failed or operation not supported on this OS"},
      {400, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
      {401, "cudaErrorIllegalState", "the operation cannot be performed in the present state"},
      {500, "cudaErrorSymbolNotFound", "named symbol not found"},
      {600, "cudaErrorNotReady", "device not ready"},
      {700, "cudaErrorIllegalAddress", "an illegal memory access was encountered"},
      {704, "cudaErrorPeerAccessAlreadyEnabled", "peer access is already enabled"},
      {712, "cudaErrorHostMemoryAlreadyRegistered", "memory range is already mapped"},
      {713, "cudaErrorHostMemoryNotRegistered", "pointer is not a registered memory region"},
      {801, "cudaErrorNotSupported", "operation not supported"},
      {900, "cudaErrorStreamCaptureUnsupported", "operation not permitted when stream is capturing"},
      {901, "cudaErrorStreamCaptureInvalidated", "operation failed due to a previous error during capture"},
      {905, "cudaErrorStreamCaptureIsolation", "dependency created on uncaptured work in another stream"},
      {906, "cudaErrorStreamCaptureImplicit", "the legacy stream would depend on a capturing blocking stream"},
      {907, "cudaErrorCapturedEvent", "operation not permitted on an event last recorded in a capturing stream"},
  };
  static const ErrorDescription unknown = {999, "cudaErrorUnknown", "unknown error"};
  for (const auto& description : known) {
    if (description.code == error) return description;
  }
  return unknown;
}

}  // namespace

std::size_t copy_limit() {
  static const std::size_t limit = setting("NULLGPU_COPY_LIMIT_BYTES", 65536, 1e15);
  return limit;
}

int initial_lag_ms() { return setting("NULLGPU_LAG_MS", 0, 1e9); }

int polls_to_wait() {
  static const int polls = setting("NULLGPU_POLLS_TO_WAIT", 0, 1e9);
  return polls;
}

int device_count() {
  static const int count = setting("NULLGPU_DEVICES", 1, 64);
  return count;
}

std::size_t device_capacity() {
  static const std::size_t bytes = setting("NULLGPU_MEMORY_GIB", 80, 4096) * (1 << 30);
  return bytes;
}

// The runtime numbers its attributes as the driver does. Those not listed read as zero.
int device_attribute(int attribute, int device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 227 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 228 << 10;
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: return 512;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return device + 1;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case kHostNumaPagesSupported:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

Handle new_handle() {
  static std::atomic<Handle> next{0x10000};
  return next += 16;
}

const char* error_name(int error) { return describe(error).name; }
const char* error_text(int error) { return describe(error).text; }

}  // namespace nullgpu
