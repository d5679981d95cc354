// Three variables can limit a device's memory: Paddle's flag and two of the vGPU convention.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "options/syntax.h"
#include "warmalloc/options.h"

namespace warmalloc::internal {

// The platform sets the vGPU variables, not the user, and an empty one means "no quota" to it.
struct QuotaSize : syntax::Size {
  static std::optional<Value> parse(std::string_view text) { return text.empty() ? 0 : Size::parse(text); }
};

// CUDA_DEVICE_MEMORY_LIMIT, with or without a device's number.
bool is_quota_variable(std::string_view name);

// The smallest limit that is set and not 0, if any. Throws Error(invalid_option) for a bad value.
std::optional<Decision<std::size_t>> select_limit(const Flags& flags, int device);

}  // namespace warmalloc::internal
