#include "allocator/tags.h"

#include <algorithm>
#include <atomic>

#include "absl/strings/str_format.h"
#include "warmalloc/errors.h"

namespace warmalloc::internal {
namespace {

// A std::thread::id is reused, and a new thread must not inherit a tag that an ended one has left open.
std::uint64_t this_thread() {
  static constinit std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t number = ++threads;
  return number;
}

}  // namespace

void Tags::begin(const std::string& name, bool keep_contents) {
  if (name.empty()) throw Error(ErrorCode::invalid_argument, "a tag needs a name that is not empty");
  const auto index = static_cast<std::uint32_t>(std::ranges::find(names_, name) - names_.begin());
  if (index == names_.size()) names_.push_back(name);
  const Tag tag{TagName{index}, keep_contents};
  const auto [scopes, is_first] = open_.try_emplace(this_thread(), std::vector{tag});
  if (!is_first) scopes->second.push_back(tag);
}

void Tags::end() {
  const auto scopes = open_.find(this_thread());
  if (scopes == open_.end()) {
    throw Error(ErrorCode::invalid_argument, "this thread has no tag open; a tag ends on the thread that began it");
  }
  scopes->second.pop_back();
  if (scopes->second.empty()) open_.erase(scopes);
}

Tag Tags::innermost() const {
  const auto scopes = open_.find(this_thread());
  return scopes != open_.end() ? scopes->second.back() : Tag{};
}

TagNames Tags::find(const TagChoice& choice) const {
  TagNames found;
  for (std::uint32_t index = 0; index < names_.size(); ++index) {
    if (!choice || std::ranges::count(*choice, names_[index]) > 0) found.insert(TagName{index});
  }
  return found;
}

void Tags::require_awake(TagName name, const char* action) const {
  if (!is_asleep(name)) return;
  const std::string memory = name == TagName::untagged
                                 ? "untagged memory"
                                 : absl::StrFormat("the memory tagged \"%s\"", names_[static_cast<std::size_t>(name)]);
  throw Error(ErrorCode::asleep,
              absl::StrFormat("warmalloc cannot %s: %s is asleep. Call wake first.", action, memory));
}

}  // namespace warmalloc::internal
