// The two kinds of time. Neither mixes with the other, or with bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace warmalloc::internal {

// A point in one stream's sequence of frees. Every stream has finished with Tick{}.
enum class Tick : std::uint64_t {};

constexpr Tick after(Tick tick) { return Tick{static_cast<std::uint64_t>(tick) + 1}; }

// The number of a request in a history. Two differ by a count of requests.
enum class Serial : std::uint64_t { never = UINT64_MAX };

constexpr Serial operator+(Serial serial, std::size_t count) {
  return Serial{static_cast<std::uint64_t>(serial) + count};
}
constexpr Serial operator-(Serial serial, std::size_t count) {
  return Serial{static_cast<std::uint64_t>(serial) - count};
}
constexpr std::size_t operator-(Serial later, Serial earlier) {
  return static_cast<std::uint64_t>(later) - static_cast<std::uint64_t>(earlier);
}

}  // namespace warmalloc::internal
