#include "warmalloc/options.h"

#include <unistd.h>

#include <string_view>
#include <utility>

#include "options/flag_names.h"
#include "options/quota.h"
#include "options/strategy_flags.h"
#include "options/syntax.h"

namespace warmalloc {
namespace {

// A row of the table.
template <internal::Syntax S>
struct Row {
  typename S::Value Options::*field;
  const char* member;
  const char* flag;
  const char* description;
};

template <class Visitor>
void for_each_row(const Visitor& visit) {
#define WARMALLOC_VISIT_ROW(type, member, initial, flag, kind, description) \
  visit(Row<internal::syntax::kind>{&Options::member, #member, flag, description});
  WARMALLOC_OPTION_TABLE(WARMALLOC_VISIT_ROW)
#undef WARMALLOC_VISIT_ROW
}

struct Parsed {
  Options options;
  std::map<std::string, std::string> source_by_member;
};

Parsed parse(const Flags& flags, int device) {
  for (const auto& [name, value] : flags) {
    if (internal::has_our_prefix(name) && !internal::is_known_flag(name)) internal::throw_unknown_flag(name);
  }

  Parsed parsed;
  for_each_row([&]<class S>(const Row<S>& row) {
    if (auto value = internal::read_flag<S>(flags, row.flag)) {
      parsed.options.*row.field = std::move(*value);
      parsed.source_by_member[row.member] = row.flag;
    }
  });
  if (const auto strategy = internal::select_strategy(flags)) {
    parsed.options.strategy = strategy->value;
    parsed.source_by_member["strategy"] = strategy->source;
  }
  if (const auto limit = internal::select_limit(flags, device)) {
    parsed.options.memory_limit = limit->value;
    parsed.source_by_member["memory_limit"] = limit->source;
  }
  return parsed;
}

}  // namespace

Flags environment_flags() {
  Flags flags;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('='));
    const bool is_relevant = internal::is_known_flag(name) || internal::has_our_prefix(name);
    if (is_relevant && name != text) flags.emplace(name, text.substr(name.size() + 1));
  }
  return flags;
}

Options parse_options(const Flags& flags, int device) { return parse(flags, device).options; }

void validate(const Options& options) {
  for_each_row([&]<class S>(const Row<S>& row) {
    if (S::allows(options.*row.field)) return;
    internal::throw_bad_value(std::string("Options::") + row.member + " or " + row.flag, S::format(options.*row.field),
                              S::kAccepts);
  });
}

std::vector<OptionValue> describe(const Options& options, const Flags& flags, int device) {
  Parsed parsed = parse(flags, device);
  std::vector<OptionValue> values;
  for_each_row([&]<class S>(const Row<S>& row) {
    const std::string& variable = parsed.source_by_member.try_emplace(row.member, "default").first->second;
    values.push_back({.member = row.member,
                      .flag = row.flag,
                      .value = S::format(options.*row.field),
                      .source = options.*row.field == parsed.options.*row.field ? variable : "program",
                      .accepts = std::string(S::kAccepts),
                      .description = row.description});
  });
  return values;
}

}  // namespace warmalloc
