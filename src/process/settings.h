// The flags that process-wide allocators are made from.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "warmalloc/options.h"

namespace warmalloc::internal {

// The environment with the program's own flags on top. They are frozen when the first allocator is made, so that all
// devices agree. Not thread-safe.
class Settings {
 public:
  Flags flags() const { return frozen_ ? *frozen_ : current(); }

  // `devices` are those whose allocator has been made. Throws Error(invalid_option), and then changes nothing.
  void set(const Flags& changes, const std::vector<int>& devices);
  void freeze(Flags flags) { frozen_ = std::move(flags); }

  // Variables that have changed in the environment since the freeze, to no effect. Each is named only once.
  std::vector<std::string> take_late_changes();

 private:
  Flags current() const;

  Flags overrides_;
  std::optional<Flags> frozen_;
  std::vector<std::string> reported_;
};

}  // namespace warmalloc::internal
