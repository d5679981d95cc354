// Options as Python spells them: keywords for an Allocator, and a mapping for set_flags.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>

#include "conversions.h"
#include "warmalloc/warmalloc.h"

namespace warmalloc::python {

// Numbers are taken in the member's own unit, and names as the flag spells them.
template <typename T>
T read_option(py::handle value, T Options::*member, const std::string& keyword, const char* flag) {
  if constexpr (std::is_enum_v<T>) {
    return parse_options({{flag, py::str(value)}}).*member;
  } else if constexpr (std::is_same_v<T, std::string>) {
    return py::module_::import("os").attr("fsencode")(value).cast<std::string>();
  } else {
    py::detail::make_caster<T> caster;
    if (caster.load(value, /*convert=*/!std::is_same_v<T, bool>)) return static_cast<T>(caster);
    const char* expected = "a number";
    if (std::is_same_v<T, bool>) expected = "True or False";
    if (std::is_same_v<T, std::size_t>) expected = "a whole number of bytes";
    if (std::is_same_v<T, std::int64_t>) expected = "a whole number";
    throw Error(ErrorCode::invalid_option, keyword + " takes " + expected + ", not " + std::string(py::repr(value)));
  }
}

inline void set_option(Options& options, const std::string& keyword, py::handle value) {
  if (keyword == "simulated_memory") {
    throw Error(ErrorCode::invalid_option, "simulated_memory is for process-wide allocators: pass a SimulatedDevice");
  }
  std::string known;
#define WARMALLOC_SET_OPTION(type, member, initial, flag, syntax, description) \
  if (keyword == #member) {                                                    \
    options.member = read_option(value, &Options::member, keyword, flag);      \
    return;                                                                    \
  }                                                                            \
  known += " " #member;
  WARMALLOC_OPTION_TABLE(WARMALLOC_SET_OPTION)
#undef WARMALLOC_SET_OPTION
  throw Error(ErrorCode::invalid_option, "there is no option " + keyword + "; the options are:" + known);
}

inline Options to_options(const py::kwargs& keywords) {
  Options options;
  for (const auto& [keyword, value] : keywords) set_option(options, py::str(keyword), value);
  return options;
}

inline Flags to_flags(const py::object& mapping) {
  Flags flags;
  for (const auto& [name, value] : py::dict(mapping)) {
    if (value.is_none()) throw Error(ErrorCode::invalid_option, std::string(py::str(name)) + " cannot be None");
    flags[py::str(name)] = py::str(value);
  }
  return flags;
}

}  // namespace warmalloc::python
