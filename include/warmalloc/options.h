// An allocator's settings, and how they are read from FLAGS_ variables.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "warmalloc/export.h"
#include "warmalloc/option_table.h"
#include "warmalloc/types.h"

namespace warmalloc {

enum class LogLevel { off, error, warning, info, debug };
enum class DeviceKind { cuda, simulated };
enum class StreamWaits { never, when_short, always };
enum class GraphPools { mapped, chunks };

// One member for each row of option_table.h. Sizes are in bytes, whatever unit the flag uses.
struct Options {
#define WARMALLOC_DECLARE_OPTION(type, member, initial, flag, syntax, description) type member = initial;
  WARMALLOC_OPTION_TABLE(WARMALLOC_DECLARE_OPTION)
#undef WARMALLOC_DECLARE_OPTION
};

// Variables by name, as the environment holds them.
using Flags = std::map<std::string, std::string>;

// The process's variables that bear on options.
WARMALLOC_API Flags environment_flags();

// `device` picks among per-device quotas. Throws Error(invalid_option), naming the flag and what it accepts.
WARMALLOC_API Options parse_options(const Flags& flags, int device = 0);

inline Options options_from_environment(int device = 0) { return parse_options(environment_flags(), device); }

// Throws Error(invalid_option) for a value out of range. Allocator's constructor calls it.
WARMALLOC_API void validate(const Options& options);

struct OptionValue {
  std::string member;
  std::string flag;
  std::string value;   // As the flag would spell it.
  std::string source;  // The variable that decided it, "default", or "program".
  std::string accepts;
  std::string description;
};

// Lists `options` in the table's order. `flags` and `device` are what it was parsed from, if anything.
WARMALLOC_API std::vector<OptionValue> describe(const Options& options, const Flags& flags = {}, int device = 0);

}  // namespace warmalloc
