// Which variables are flags, and what a misspelt one was meant to be.
#pragma once

#include <string_view>

namespace warmalloc::internal {

// Whether the parser reads a variable of this name.
bool is_known_flag(std::string_view name);

// Whether the name starts with FLAGS_warmalloc, in any case. Other FLAGS_ variables may belong to other libraries.
bool has_our_prefix(std::string_view name);

// Throws Error(invalid_option), with the nearest known flag if one is near, and else with all of them.
[[noreturn]] void throw_unknown_flag(std::string_view name);

}  // namespace warmalloc::internal
