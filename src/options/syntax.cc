#include "options/syntax.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "warmalloc/errors.h"

namespace warmalloc::internal {
namespace {

constexpr double kMebibyte = 1 << 20;

// Reads a number off the front of `text`. Unlike strtod, this does not depend on the locale.
template <class T>
std::optional<T> take_number(std::string_view& text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{}) return std::nullopt;
  text.remove_prefix(static_cast<std::size_t>(end - text.data()));
  return value;
}

template <class T>
std::optional<T> whole_text_as(std::string_view text) {
  const auto value = take_number<T>(text);
  return text.empty() ? value : std::nullopt;
}

// All units are binary, as they are for GPU memory and for the vGPU variables.
std::optional<double> bytes_per(std::string_view unit) {
  const std::string word = canonical_word(trim(unit));
  if (word.empty() || word == "b") return 1;
  const std::size_t power = std::string_view("kmgt").find(word.front());
  const std::string rest = word.substr(1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "i" || rest == "ib")) {
    return std::nullopt;
  }
  return std::ldexp(1024, 10 * static_cast<int>(power));
}

std::optional<std::size_t> to_bytes(double count, double unit) {
  const double bytes = count * unit;
  const bool is_representable = bytes >= 0 && bytes < 0x1p63;  // False for NaN too.
  const bool splits_a_byte = unit == 1 && bytes != std::floor(bytes);
  const bool rounds_to_zero = bytes > 0 && bytes < 1;  // Zero often means "no limit".
  if (!is_representable || splits_a_byte || rounds_to_zero) return std::nullopt;
  return static_cast<std::size_t>(bytes);
}

const char* name_of(Strategy strategy) { return to_string(strategy); }

const char* name_of(LogLevel level) {
  constexpr std::array kNames = {"off", "error", "warning", "info", "debug"};
  return kNames.at(static_cast<std::size_t>(level));
}

const char* name_of(DeviceKind kind) { return kind == DeviceKind::cuda ? "cuda" : "simulated"; }

const char* name_of(StreamWaits waits) {
  constexpr std::array kNames = {"never", "when_short", "always"};
  return kNames.at(static_cast<std::size_t>(waits));
}

const char* name_of(GraphPools pools) { return pools == GraphPools::mapped ? "mapped" : "chunks"; }

}  // namespace

namespace syntax {

std::optional<bool> Boolean::parse(std::string_view text) {
  const std::string word = canonical_word(text);
  if (word == "true" || word == "on" || word == "yes" || word == "1") return true;
  if (word == "false" || word == "off" || word == "no" || word == "0") return false;
  return std::nullopt;
}

std::optional<std::size_t> Size::parse(std::string_view text) {
  const auto count = take_number<double>(text);
  const auto unit = bytes_per(text);
  return count && unit ? to_bytes(*count, *unit) : std::nullopt;
}

std::string Size::format(Value value) {
  constexpr std::array kUnits = {"", "KiB", "MiB", "GiB", "TiB"};
  std::size_t unit = 0;
  for (; value != 0 && value % 1024 == 0 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return std::to_string(value) + kUnits[unit];
}

std::optional<std::size_t> Mebibytes::parse(std::string_view text) {
  const auto count = whole_text_as<double>(text);
  return count ? to_bytes(*count, kMebibyte) : std::nullopt;
}

std::string Mebibytes::format(Value value) { return Number::format(static_cast<double>(value) / kMebibyte); }

std::optional<double> Number::parse(std::string_view text) { return whole_text_as<double>(text); }

std::string Number::format(Value value) {
  std::array<char, 32> digits{};
  const auto style =
      std::abs(value) >= 1 && std::abs(value) < 1e15 ? std::chars_format::fixed : std::chars_format::general;
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value, style).ptr};
}

std::optional<std::int64_t> SignedMilliseconds::parse(std::string_view text) { return whole_text_as<Value>(text); }

template <auto kLast>
auto Named<kLast>::parse(std::string_view text) -> std::optional<Value> {
  const std::string word = canonical_word(text);
  for (int index = 0; index <= static_cast<int>(kLast); ++index) {
    if (word == name_of(static_cast<Value>(index))) return static_cast<Value>(index);
  }
  return std::nullopt;
}

template <auto kLast>
std::string Named<kLast>::format(Value value) {
  return allows(value) ? name_of(value) : std::to_string(static_cast<int>(value));
}

template struct Named<Strategy::cuda_malloc_async>;
template struct Named<LogLevel::debug>;
template struct Named<DeviceKind::simulated>;
template struct Named<StreamWaits::always>;
template struct Named<GraphPools::chunks>;

}  // namespace syntax

std::string_view trim(std::string_view text) {
  while (!text.empty()) {
    const bool is_quoted = text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
    const bool starts_blank = absl::ascii_isspace(static_cast<unsigned char>(text.front()));
    const bool ends_blank = absl::ascii_isspace(static_cast<unsigned char>(text.back()));
    if (!is_quoted && !starts_blank && !ends_blank) break;
    if (is_quoted || starts_blank) text.remove_prefix(1);
    if (is_quoted || !starts_blank) text.remove_suffix(1);
  }
  return text;
}

std::string canonical_word(std::string_view text) {
  std::string word(text);
  absl::AsciiStrToLower(&word);
  std::replace(word.begin(), word.end(), '-', '_');
  std::replace(word.begin(), word.end(), ' ', '_');
  return word;
}

std::string printable(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  return absl::CHexEscape(std::string(text.substr(0, kLongest))) + (text.size() > kLongest ? "..." : "");
}

void throw_bad_value(std::string_view flag, std::string_view text, std::string_view accepts) {
  throw Error(ErrorCode::invalid_option,
              std::string(flag) + "=\"" + printable(text) + "\" is not valid; it accepts " + std::string(accepts));
}

}  // namespace warmalloc::internal
