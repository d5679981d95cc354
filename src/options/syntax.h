// The kinds of value that flags take. The option table names one for each flag.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "warmalloc/options.h"

namespace warmalloc::internal {

// `parse` reads text that has been trimmed, `allows` checks the range, and `format` gives text that parses back.
template <class S>
concept Syntax = requires(std::string_view text, typename S::Value value) {
  { S::parse(text) } -> std::same_as<std::optional<typename S::Value>>;
  { S::allows(value) } -> std::same_as<bool>;
  { S::format(value) } -> std::same_as<std::string>;
  { S::kAccepts } -> std::convertible_to<std::string_view>;
};

namespace syntax {

struct Boolean {
  using Value = bool;
  static constexpr std::string_view kAccepts = "true, on, yes or 1; false, off, no or 0";
  static std::optional<Value> parse(std::string_view text);
  static bool allows(Value /*value*/) { return true; }
  static std::string format(Value value) { return value ? "true" : "false"; }
};

struct Size {
  using Value = std::size_t;
  static constexpr std::string_view kAccepts = "bytes, or a size such as 512MiB or 1.5G, up to 1024TiB";
  static std::optional<Value> parse(std::string_view text);
  // Far beyond any device, and far enough from overflow that sums and products of options are safe.
  static bool allows(Value value) { return value <= Value{1} << 50U; }
  static std::string format(Value value);
};

struct Mebibytes : Size {
  static constexpr std::string_view kAccepts = "a number of MiB without a unit, from 0 to 1073741824";
  static std::optional<Value> parse(std::string_view text);
  static std::string format(Value value);
};

struct Alignment : Size {
  static constexpr std::string_view kAccepts = "256 or 512";
  static bool allows(Value value) { return value == 256 || value == 512; }
};

struct Number {
  using Value = double;
  static std::optional<Value> parse(std::string_view text);
  static std::string format(Value value);
};

struct Fraction : Number {
  static constexpr std::string_view kAccepts = "a number from 0 to 1";
  static bool allows(Value value) { return value >= 0 && value <= 1; }
};

struct Factor : Number {
  static constexpr std::string_view kAccepts = "a number from 1 to 1000";
  static bool allows(Value value) { return value >= 1 && value <= 1000; }
};

struct SignedMilliseconds {
  using Value = std::int64_t;
  static constexpr std::string_view kAccepts = "a whole number of milliseconds, up to 10^12";
  static std::optional<Value> parse(std::string_view text);
  // A deadline in nanoseconds must fit in 63 bits.
  static bool allows(Value value) { return value <= 1'000'000'000'000; }
  static std::string format(Value value) { return std::to_string(value); }
};

struct Milliseconds : SignedMilliseconds {
  static constexpr std::string_view kAccepts = "a whole number of milliseconds, from 0 to 10^12";
  static bool allows(Value value) { return value >= 0 && SignedMilliseconds::allows(value); }
};

struct Path {
  using Value = std::string;
  static constexpr std::string_view kAccepts = "a path, or nothing";
  static std::optional<Value> parse(std::string_view text) { return Value(text); }
  static bool allows(const Value& value) { return value.find('\0') == Value::npos; }
  static std::string format(const Value& value) { return value; }
};

// An enumeration whose values run from 0 to `kLast`, written by name.
template <auto kLast>
struct Named {
  using Value = decltype(kLast);
  static std::optional<Value> parse(std::string_view text);
  static bool allows(Value value) { return value >= Value{} && value <= kLast; }
  static std::string format(Value value);
};

struct StrategyName : Named<Strategy::cuda_malloc_async> {
  static constexpr std::string_view kAccepts = "planned, auto_growth, auto_growth_v2 or cuda_malloc_async";
};

struct LogLevelName : Named<LogLevel::debug> {
  static constexpr std::string_view kAccepts = "off, error, warning, info or debug";
};

struct DeviceKindName : Named<DeviceKind::simulated> {
  static constexpr std::string_view kAccepts = "cuda or simulated";
};

struct StreamWaitsName : Named<StreamWaits::always> {
  static constexpr std::string_view kAccepts = "never, when_short or always";
};

struct GraphPoolsName : Named<GraphPools::chunks> {
  static constexpr std::string_view kAccepts = "mapped or chunks";
};

}  // namespace syntax

// Drops the spaces and quotes that shells and environment files leave around a value.
std::string_view trim(std::string_view text);

// Lower case, with underscores for hyphens and spaces.
std::string canonical_word(std::string_view text);

// Short, ASCII, and so safe in a message.
std::string printable(std::string_view text);

[[noreturn]] void throw_bad_value(std::string_view flag, std::string_view text, std::string_view accepts);

// Gives nothing if the flag is not set. Throws Error(invalid_option) for a bad value.
template <Syntax S>
std::optional<typename S::Value> read_flag(const Flags& flags, const std::string& flag) {
  const auto found = flags.find(flag);
  if (found == flags.end()) return std::nullopt;
  auto value = S::parse(trim(found->second));
  if (!value || !S::allows(*value)) throw_bad_value(flag, found->second, S::kAccepts);
  return value;
}

// A value that several variables have a say in, and the one that had the last word.
template <class Value>
struct Decision {
  Value value;
  std::string source;
};

}  // namespace warmalloc::internal
