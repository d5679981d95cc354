// Figures as people read them.
#pragma once

#include <cstddef>
#include <string>

namespace warmalloc::internal {

// "512 B", "1.50 GiB".
std::string format_bytes(std::size_t bytes);

}  // namespace warmalloc::internal
