// What a block was tagged with.
#pragma once

#include <cstdint>
#include <utility>

#include "memory/extent.h"

namespace warmalloc::internal {

// Stands for a tag's name. Memory sleeps and wakes by these.
enum class TagName : std::uint32_t { untagged = 0 };

// Blocks of different tags never lie in one extent.
struct Tag {
  TagName name = TagName::untagged;
  bool keeps_contents = true;
  Tier tier = Tier::device;  // Where the arena puts new extents.
  bool in_chunks = false;    // The arena serves the requests with BlockRequest::in_chunk.

  bool operator==(const Tag&) const = default;

  template <class State>
  friend State AbslHashValue(State state, Tag tag) {  // NOLINT(readability-identifier-naming)
    return State::combine(std::move(state), tag.name, tag.keeps_contents, tag.tier, tag.in_chunks);
  }
};

}  // namespace warmalloc::internal
