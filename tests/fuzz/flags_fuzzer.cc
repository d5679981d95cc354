// The input is lines of NAME=value. The parser refuses them by name, or gives valid options that can be read back.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <sstream>
#include <string>

#include "fuzz/require.h"
#include "warmalloc/errors.h"
#include "warmalloc/options.h"

namespace warmalloc::fuzz {
namespace {

Flags split(const std::string& text) {
  Flags flags;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const std::size_t equals = line.find('=');
    if (equals != std::string::npos) flags[line.substr(0, equals)] = line.substr(equals + 1);
  }
  return flags;
}

// An odd name may be shown shortened or escaped, so its start has to do.
bool names_one_of(const std::string& message, const Flags& flags) {
  constexpr std::size_t kStart = 15;
  return std::ranges::any_of(flags, [&](const auto& flag) {
    return !flag.first.empty() && message.find(flag.first.substr(0, kStart)) != std::string::npos;
  });
}

void check_flags(const Flags& flags) {
  Options options;
  try {
    options = parse_options(flags);
  } catch (const Error& error) {
    require(error.code() == ErrorCode::invalid_option && names_one_of(error.what(), flags), error.what());
    return;
  }
  validate(options);

  Flags spelt;
  for (const OptionValue& value : describe(options, flags)) {
    require(value.source != "program", value.flag + " has no source");
    spelt[value.flag] = value.value;
  }
  const Options again = parse_options(spelt);
#define WARMALLOC_COMPARE_OPTION(type, member, initial, flag, syntax, description) \
  require(again.member == options.member, flag " does not read back from " + spelt[flag]);
  WARMALLOC_OPTION_TABLE(WARMALLOC_COMPARE_OPTION)
#undef WARMALLOC_COMPARE_OPTION
}

}  // namespace
}  // namespace warmalloc::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {  // NOLINT: libFuzzer's name
  warmalloc::fuzz::check_flags(warmalloc::fuzz::split({data, data + size}));
  return 0;
}
