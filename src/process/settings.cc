#include "process/settings.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "options/flag_names.h"
#include "options/quota.h"
#include "warmalloc/errors.h"

namespace warmalloc::internal {
namespace {

Flags overlay(Flags top, Flags bottom) {
  top.merge(bottom);
  return top;
}

// Setting a flag late to what is in force anyway is no change, however it is spelt.
void require_same_options(const Flags& before, const Flags& after, int device) {
  const auto old_values = describe(parse_options(before, device), before, device);
  const auto new_values = describe(parse_options(after, device), after, device);
  for (std::size_t i = 0; i < old_values.size(); ++i) {
    if (old_values[i].value == new_values[i].value) continue;
    const std::string& flag = new_values[i].source == "default" ? old_values[i].source : new_values[i].source;
    throw Error(ErrorCode::invalid_option,
                absl::StrFormat("%s comes too late: the allocator of device %d has been made, with %s \"%s\". Set it "
                                "before the first allocation",
                                flag, device, old_values[i].member, old_values[i].value));
  }
}

}  // namespace

Flags Settings::current() const { return overlay(overrides_, environment_flags()); }

void Settings::set(const Flags& changes, const std::vector<int>& devices) {
  for (const auto& [name, value] : changes) {
    if (!is_known_flag(name)) throw_unknown_flag(name);
    if (is_quota_variable(name)) read_flag<QuotaSize>(changes, name);  // It may be for any device.
  }
  const Flags before = flags();
  Flags after = overlay(changes, before);
  parse_options(after);
  for (const int device : devices) require_same_options(before, after, device);

  overrides_ = overlay(changes, overrides_);
  if (frozen_) frozen_ = std::move(after);
}

std::vector<std::string> Settings::take_late_changes() {
  std::vector<std::string> names;
  if (!frozen_) return names;
  for (const auto& [name, value] : current()) {
    const auto old = frozen_->find(name);
    const bool has_changed = old == frozen_->end() || old->second != value;
    if (has_changed && std::count(reported_.begin(), reported_.end(), name) == 0) names.push_back(name);
  }
  reported_.insert(reported_.end(), names.begin(), names.end());
  return names;
}

}  // namespace warmalloc::internal
