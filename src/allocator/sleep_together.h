// A sleep or a wake of several allocators at once.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "allocator/core.h"

namespace warmalloc::internal {

// Makes the change on all of them, or throws and makes it on none. Callers agree on their order. A tag must be known
// to one of them, or be in `known`.
SleepReport change_together(std::span<Core* const> cores, Sleep::Change change, const TagChoice& choice,
                            std::vector<std::string> known = {});

}  // namespace warmalloc::internal
