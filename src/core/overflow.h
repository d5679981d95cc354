// Decides which blocks lie on the host under FLAGS_warmalloc_memory_scaling. See "Overflow" in docs/design.md.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "strategy/arena.h"
#include "warmalloc/allocator.h"

namespace warmalloc::internal {

// A block is *hot* unless it has been called cold. While the flag is set, this sees every request and free.
class Overflow {
 public:
  explicit Overflow(const Context& context) : context_(context) {}

  bool is_on() const { return context_.memory.quota.overflows_to_host(); }

  void note_allocated(const Block& block, bool is_cold) noexcept;
  void note_freed(const Block& block) noexcept;
  // The block counts as having been cold since it was made, as far as the present step goes.
  void mark_cold(const Block& block);
  // Call it before the context counts the step.
  void mark_step();

  // Whether the device can hold so much more cold memory beside the job's peak.
  bool has_room_for_cold(std::size_t bytes) const { return need(kStepsRemembered) + margin() + bytes <= capacity(); }
  // Those of `blocks` that a copy would put in a better place.
  std::vector<MisplacedBlock> misplaced(std::span<const Block* const> blocks);
  // Every other step, tells how much memory the host should go on holding.
  std::optional<std::size_t> review();
  void report(Stats& stats) const;

 private:
  // Cold blocks make way for a peak that comes twice in the first number of steps, and come back once it has not come
  // twice in the second. A rarer peak is a spike, which overflows for a moment.
  static constexpr std::size_t kStepsOfHabit = 8;
  static constexpr std::size_t kStepsRemembered = 32;
  // A scalar, such as a count of steps, is read by every thread of a kernel.
  static constexpr std::size_t kLargestScalar = 4096;
  // Cold blocks leave this part of the device to the hot ones beyond their peak, for the extents that those pin.
  static constexpr std::size_t kMarginPart = 32;
  static constexpr std::size_t kShortestStep = 16;  // In requests.

  struct Record {
    std::size_t on_host = 0;
    std::uint64_t step = 0;       // In which the block was made.
    std::size_t peak_before = 0;  // Of the hot blocks in that step, until then.
    bool is_cold = false;
    bool is_misplaced = false;  // Its owner has been told to copy it.
  };

  struct Bytes {
    std::size_t on_device() const { return live - on_host; }
    void add(const Block& block, const Record& record) {
      live += block.size;
      on_host += record.on_host;
    }
    void subtract(const Block& block, const Record& record) {
      live -= block.size;
      on_host -= record.on_host;
    }

    std::size_t live = 0;
    std::size_t on_host = 0;
  };

  // The peaks of the hot blocks in the present step.
  struct Step {
    std::size_t peak() const { return std::max(live, before_marked.value_or(0)); }

    std::size_t live = 0;
    std::size_t on_host = 0;
    std::optional<std::size_t> before_marked{};  // Before the first of the blocks that have since been marked cold.
    std::size_t waste = 0;
  };

  std::size_t capacity() const { return context_.memory.quota.capacity(); }
  std::size_t margin() const { return capacity() / kMarginPart; }
  std::size_t live_on_host() const { return hot_.on_host + cold_.on_host; }
  // What the device has to hold at the usual peak of the last `steps`, with the cold blocks that are on it now.
  std::size_t need(std::size_t steps) const;
  std::vector<MisplacedBlock> to_evict(std::span<const Block* const> blocks) const;
  std::vector<MisplacedBlock> to_bring_back(std::span<const Block* const> blocks) const;

  const Context& context_;
  absl::flat_hash_map<Address, Record> records_;
  Bytes hot_;
  Bytes cold_;
  std::size_t most_needed_ = 0;
  std::size_t waste_ = 0;  // The device's memory that no block could use, in the last step that overflowed.

  Step step_;
  std::array<std::size_t, kStepsRemembered> peaks_{};
  std::uint64_t steps_on_host_ = 0;
  std::uint64_t marked_at_ = 0;  // In Context::allocations, as are the next two.
  std::uint64_t marked_length_ = 0;
  std::uint64_t reviewed_at_ = 0;
  Range swing_;  // The least and the most that has been live on the host since the last review.
};

}  // namespace warmalloc::internal
