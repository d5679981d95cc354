// Sizes and rounding.
#pragma once

#include <cstddef>
#include <cstdint>

namespace warmalloc::internal {

using Address = std::uintptr_t;

constexpr std::size_t kMiB = std::size_t{1} << 20U;
constexpr std::size_t kGiB = std::size_t{1} << 30U;
// Every address and size is a multiple of this.
constexpr std::size_t kMinAlignment = 256;

// `unit` is a power of two.
constexpr std::size_t round_down(std::size_t value, std::size_t unit) { return value & ~(unit - 1); }
constexpr std::size_t round_up(std::size_t value, std::size_t unit) { return round_down(value + unit - 1, unit); }

// How far `value` is above `threshold`, or 0.
constexpr std::size_t excess(std::size_t value, std::size_t threshold) {
  return value > threshold ? value - threshold : 0;
}

// Fibonacci hashing: the high bits of the result depend on all bits of `value`.
constexpr std::uint64_t scramble(std::uint64_t value) { return value * 0x9E3779B97F4A7C15ULL; }

}  // namespace warmalloc::internal
