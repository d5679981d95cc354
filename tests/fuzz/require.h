// How a fuzz target reports a find.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

namespace warmalloc::fuzz {

inline void require(bool promise, const std::string& otherwise) {
  if (promise) return;
  std::fprintf(stderr, "broken promise: %s\n", otherwise.c_str());
  std::abort();
}

}  // namespace warmalloc::fuzz
