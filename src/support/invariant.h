// How a structure's checker reports.
#pragma once

#include <string>

#include "warmalloc/errors.h"

namespace warmalloc::internal {

inline void expect(bool holds, const char* invariant) {
  if (!holds) throw Error(ErrorCode::device_failure, std::string("an invariant is broken: ") + invariant);
}

}  // namespace warmalloc::internal
