// Four flags can select the strategy: ours and three of Paddle's.
#pragma once

#include <optional>

#include "options/syntax.h"
#include "warmalloc/options.h"

namespace warmalloc::internal {

inline constexpr const char* kStrategyFlag = "FLAGS_warmalloc_strategy";
inline constexpr const char* kPaddleAsyncFlag = "FLAGS_use_cuda_malloc_async_allocator";
inline constexpr const char* kPaddleV2Flag = "FLAGS_use_auto_growth_v2";
inline constexpr const char* kPaddleFamilyFlag = "FLAGS_allocator_strategy";

// Gives nothing if no flag selects a strategy. Throws Error(invalid_option) for a bad value or a conflict.
std::optional<Decision<Strategy>> select_strategy(const Flags& flags);

}  // namespace warmalloc::internal
