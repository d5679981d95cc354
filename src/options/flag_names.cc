#include "options/flag_names.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "options/quota.h"
#include "options/strategy_flags.h"
#include "options/syntax.h"
#include "warmalloc/errors.h"

namespace warmalloc::internal {
namespace {

struct KnownFlag {
  std::string_view name;
  std::string_view member;  // People try FLAGS_warmalloc_memory_limit for a flag that has Paddle's name.
};

#define WARMALLOC_KNOWN_FLAG(type, member, initial, flag, syntax, description) KnownFlag{flag, #member},
constexpr std::array kKnownFlags = {WARMALLOC_OPTION_TABLE(WARMALLOC_KNOWN_FLAG)  //
                                    KnownFlag{kPaddleAsyncFlag, {}},
                                    KnownFlag{kPaddleV2Flag, {}}, KnownFlag{kPaddleFamilyFlag, {}}};
#undef WARMALLOC_KNOWN_FLAG

// The part of a name that tells flags apart.
std::string stem(std::string_view name) {
  constexpr std::size_t kLongest = 100;
  std::string word = canonical_word(name.substr(0, kLongest));
  for (const std::string_view prefix : {"flags_", "warmalloc", "_"}) {
    if (word.starts_with(prefix)) word.erase(0, prefix.size());
  }
  return word;
}

// Levenshtein's.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

bool is_known_flag(std::string_view name) {
  return is_quota_variable(name) ||
         std::any_of(kKnownFlags.begin(), kKnownFlags.end(), [&](const KnownFlag& flag) { return flag.name == name; });
}

bool has_our_prefix(std::string_view name) {
  constexpr std::string_view kPrefix = "flags_warmalloc";
  return canonical_word(name.substr(0, kPrefix.size())) == kPrefix;
}

void throw_unknown_flag(std::string_view name) {
  const std::string typed = stem(name);
  const auto distance = [&](const KnownFlag& flag) {
    const std::size_t to_name = edit_distance(typed, stem(flag.name));
    return flag.member.empty() ? to_name : std::min(to_name, edit_distance(typed, flag.member));
  };
  const KnownFlag& nearest = *std::min_element(kKnownFlags.begin(), kKnownFlags.end(),
                                               [&](const auto& a, const auto& b) { return distance(a) < distance(b); });

  std::string message = printable(name) + " is not a flag of warmalloc; ";
  if (distance(nearest) <= std::max<std::size_t>(2, typed.size() / 3)) {
    message.append("did you mean ").append(nearest.name).append("?");
  } else {
    message += "the flags are";
    for (const KnownFlag& flag : kKnownFlags) message.append(" ").append(flag.name);
  }
  throw Error(ErrorCode::invalid_option, message);
}

}  // namespace warmalloc::internal
