// Gives blocks of known lifetimes fixed offsets in as little memory as it can.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace warmalloc::internal {

// Time is a circle of whole numbers, because the step repeats. A block is live at `birth` and for `lifetime` ticks in
// all, which is at least one and at most the whole circle.
struct Tenancy {
  std::size_t size = 0;
  std::size_t birth = 0;
  std::size_t lifetime = 0;
};

struct Packing {
  std::vector<std::size_t> offsets;  // One for each block.
  std::size_t height = 0;
};

// The most bytes that are live at once. No packing is lower.
std::size_t peak_load(std::span<const Tenancy> blocks, std::size_t circle);

// The result depends on the input alone. Each offset is a sum of sizes, and so shares their alignment.
Packing pack(std::span<const Tenancy> blocks, std::size_t circle);

}  // namespace warmalloc::internal
