// The text of an out-of-memory error.
#pragma once

#include <string>

#include "warmalloc/errors.h"
#include "warmalloc/options.h"

namespace warmalloc::internal {

std::string out_of_memory_message(const OutOfMemory::Details& details, const Options& options, Strategy strategy,
                                  bool capture_open, bool lacks_addresses);

}  // namespace warmalloc::internal
