#include "warmalloc/adapters/onnxruntime.h"

#include <array>
#include <cstddef>
#include <exception>
#include <utility>

#include "process/registry.h"
#include "support/log.h"
#include "warmalloc/c_api.h"
#include "warmalloc/process.h"

namespace warmalloc::internal {
namespace {

void log_failure(int device, const char* cause) noexcept {
  Log(allocator(device).options().log_level).write(LogLevel::error, "for ONNX Runtime: %s", cause);
}

// An exception would carry the cause, but only for null does the provider retry a step's one block in pieces.
[[gnu::noinline]] void* allocate_or_log(int device, std::size_t bytes) noexcept {
  void* pointer = nullptr;
  if (warmalloc_malloc(&pointer, bytes, device, nullptr) != WARMALLOC_OK) log_failure(device, warmalloc_last_error());
  return pointer;
}

[[gnu::noinline]] void empty_cache_or_log(int device) noexcept {
  try {
    allocator(device).empty_cache();
  } catch (const std::exception& error) {
    log_failure(device, error.what());
  }
}

void free_block(void* pointer) noexcept { deallocate(pointer); }

// The provider passes no device and does not make its own current, so each device has functions of its own.
template <int... kDevices>
constexpr auto make_table(std::integer_sequence<int, kDevices...> /*devices*/) {
  return std::array{warmalloc_onnxruntime_functions{
      .gpu_external_alloc = [](std::size_t bytes) { return allocate_or_log(kDevices, bytes); },
      .gpu_external_free = free_block,
      .gpu_external_empty_cache = [] { empty_cache_or_log(kDevices); },
  }...};
}

constexpr auto kFunctions = make_table(std::make_integer_sequence<int, registry::kMaxDevices>());

}  // namespace
}  // namespace warmalloc::internal

warmalloc_onnxruntime_functions warmalloc_get_onnxruntime_functions(int device) {
  void* nothing = nullptr;  // A request for no bytes checks the device and makes its allocator.
  if (warmalloc_malloc(&nothing, 0, device, nullptr) != WARMALLOC_OK) return {};
  return warmalloc::internal::kFunctions[static_cast<std::size_t>(device)];
}
