// Messages to the host's handler, or else to standard error.
#pragma once

#include <array>

#include "absl/strings/str_format.h"
#include "warmalloc/options.h"

namespace warmalloc::internal {

class Log {
 public:
  explicit Log(LogLevel level) : level_(level) {}

  template <class... Arguments>
  void write(LogLevel level, const absl::FormatSpec<Arguments...>& format,
             const Arguments&... arguments) const noexcept {
    if (level <= level_) format_and_send<Arguments...>(level, format, arguments...);
  }

 private:
  // The text is on the stack, since the host may be out of memory. It has room for a path and its explanation.
  template <class... Arguments>
  [[gnu::cold, gnu::noinline]] static void format_and_send(LogLevel level, const absl::FormatSpec<Arguments...>& format,
                                                           const Arguments&... arguments) noexcept {
    std::array<char, 8192> message{};
    absl::SNPrintF(message.data(), message.size(), format, arguments...);
    send(level, message.data());
  }

  static void send(LogLevel level, const char* message) noexcept;

  LogLevel level_;
};

}  // namespace warmalloc::internal
