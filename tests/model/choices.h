// The decisions that make up a random program, read from a fuzzer's bytes or drawn from a seed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <random>
#include <span>

namespace warmalloc::model {

// Zero bytes always make the plainest choice, so a fuzzer that shrinks an input also simplifies its program.
class Choices {
 public:
  explicit Choices(std::span<const std::uint8_t> bytes) : bytes_(bytes), engine_(0) {}
  explicit Choices(std::uint64_t seed) : seeded_(true), engine_(seed) {}

  bool exhausted() const { return !seeded_ && bytes_.empty(); }

  std::size_t below(std::size_t bound) {
    if (seeded_) return engine_() % bound;
    std::size_t value = 0;
    for (std::size_t rest = bound - 1; rest > 0 && !bytes_.empty(); rest >>= 8U) {
      value = (value << 8U) | bytes_.front();
      bytes_ = bytes_.subspan(1);
    }
    return value % bound;
  }
  std::size_t between(std::size_t least, std::size_t most) { return least + below(most - least + 1); }
  bool one_in(std::size_t odds) { return below(odds) == odds - 1; }

  template <class Value>
  Value among(std::initializer_list<Value> values) {
    return values.begin()[below(values.size())];
  }

 private:
  bool seeded_ = false;
  std::span<const std::uint8_t> bytes_;
  std::mt19937_64 engine_;
};

}  // namespace warmalloc::model
