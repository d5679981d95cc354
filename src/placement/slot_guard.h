// Knows which parts of a plan's addresses are taken.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "placement/range_set.h"

namespace warmalloc::internal {

// The addresses are cut at every slot boundary, and each piece has one bit. Two slots overlap exactly if they share a
// bit, whatever the order of frees, and most slots span no more than two words.
class SlotGuard {
 public:
  // The bits of a range. The default is a bit that is never clear.
  struct Bits {
    std::uint64_t first_mask = 1;
    std::uint64_t last_mask = 1;
    std::uint32_t first_word = 0;
    std::uint32_t last_word = 0;
  };

  SlotGuard() = default;

  // All bits start set.
  explicit SlotGuard(std::vector<std::size_t> cuts) : cuts_(std::move(cuts)) {
    std::sort(cuts_.begin(), cuts_.end());
    cuts_.erase(std::unique(cuts_.begin(), cuts_.end()), cuts_.end());
    words_.assign(cuts_.size() / kWordBits + 1, kAll);
  }

  // `range` begins and ends at cuts.
  Bits bits_of(Range range) const { return bits_between(cut_from(range.begin), cut_from(range.end)); }

  bool try_set(const Bits& bits) noexcept {
    std::uint64_t taken = (words_[bits.first_word] & bits.first_mask) | (words_[bits.last_word] & bits.last_mask);
    for (std::uint32_t word = bits.first_word + 1; word < bits.last_word; ++word) taken |= words_[word];
    if (taken != 0) return false;
    flip(bits);
    return true;
  }

  // The bits must have been set by try_set.
  void clear(const Bits& bits) noexcept { flip(bits); }

  void set_all() noexcept { std::fill(words_.begin(), words_.end(), kAll); }

  // Clears the pieces that lie wholly within `range`. They must all be set.
  void open(Range range) noexcept {
    const std::size_t first = cut_from(range.begin);
    const std::size_t past_last = cut_from(range.end + 1);
    if (first + 1 < past_last) flip(bits_between(first, past_last - 1));
  }

 private:
  static constexpr std::size_t kWordBits = 64;
  static constexpr std::uint64_t kAll = ~std::uint64_t{0};

  std::size_t cut_from(std::size_t address) const {
    return std::lower_bound(cuts_.begin(), cuts_.end(), address) - cuts_.begin();
  }

  // The piece that ends at cut i has bit i, which leaves bit 0 to stay set.
  static Bits bits_between(std::size_t first_cut, std::size_t last_cut) {
    const std::size_t first = first_cut + 1;
    Bits bits{.first_mask = kAll << (first % kWordBits),
              .last_mask = kAll >> (kWordBits - 1 - last_cut % kWordBits),
              .first_word = static_cast<std::uint32_t>(first / kWordBits),
              .last_word = static_cast<std::uint32_t>(last_cut / kWordBits)};
    if (bits.first_word == bits.last_word) bits.first_mask &= std::exchange(bits.last_mask, 0);
    return bits;
  }

  void flip(const Bits& bits) noexcept {
    words_[bits.first_word] ^= bits.first_mask;
    words_[bits.last_word] ^= bits.last_mask;
    for (std::uint32_t word = bits.first_word + 1; word < bits.last_word; ++word) words_[word] = ~words_[word];
  }

  std::vector<std::size_t> cuts_;
  std::vector<std::uint64_t> words_ = {kAll};
};

}  // namespace warmalloc::internal
