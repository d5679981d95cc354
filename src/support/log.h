// Messages to standard error.
#pragma once

#include <cstdio>

#include "absl/strings/str_format.h"
#include "warmalloc/options.h"

namespace warmalloc::internal {

class Log {
 public:
  explicit Log(LogLevel level) : level_(level) {}

  template <class... Arguments>
  void write(LogLevel level, const absl::FormatSpec<Arguments...>& format,
             const Arguments&... arguments) const noexcept {
    if (level > level_) return;
    flockfile(stderr);
    std::fputs(prefix(level), stderr);
    absl::FPrintF(stderr, format, arguments...);
    std::fputc('\n', stderr);
    funlockfile(stderr);
  }

 private:
  static const char* prefix(LogLevel level) {
    if (level == LogLevel::error) return "warmalloc: error: ";
    return level == LogLevel::warning ? "warmalloc: warning: " : "warmalloc: ";
  }

  LogLevel level_;
};

}  // namespace warmalloc::internal
