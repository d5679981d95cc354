// The settings, and the GPU that they describe.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

namespace nullgpu {

using Address = std::uintptr_t;
using Handle = std::uintptr_t;

constexpr std::size_t kGranularity = std::size_t{2} << 20;
constexpr int kDriverVersion = 13000;
constexpr int kHost = -1;

int device_count();
std::size_t device_capacity();
std::size_t copy_limit();
int initial_lag_ms();
int polls_to_wait();
int device_attribute(int attribute, int device);
inline bool is_device(int device) { return device >= 0 && device < device_count(); }

// Returns a value that is not null, not a special stream and was never returned before.
Handle new_handle();
template <class Pointer>
Pointer new_handle_as() {
  return reinterpret_cast<Pointer>(new_handle());
}

const char* error_name(int error);
const char* error_text(int error);

}  // namespace nullgpu
