#include "core/overflow.h"

#include <algorithm>
#include <utility>

namespace warmalloc::internal {
namespace {

MisplacedBlock name(const Block& block, bool is_cold) {
  return {reinterpret_cast<void*>(block.address), is_cold};  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

// The books

void Overflow::note_allocated(const Block& block, bool is_cold) noexcept {
  Record record{.step = context_.marked_steps, .peak_before = step_.live, .is_cold = is_cold};
  if (context_.memory.quota.on_host().current() > 0) {
    record.on_host = context_.memory.pages.count(block.range(), &Extent::is_on_host);
  }
  if (block.arena->tag().tier == Tier::either) {
    const std::size_t wanted = hot_.on_device() + cold_.on_device() + block.size;
    waste_ = step_.waste = std::max(step_.waste, excess(capacity(), wanted));
  }
  records_.insert_or_assign(block.address, record);
  (is_cold ? cold_ : hot_).add(block, record);
  swing_.end = std::max(swing_.end, live_on_host());
  if (is_cold) return;
  step_.live = std::max(step_.live, hot_.live);
  step_.on_host = std::max(step_.on_host, hot_.on_host);
}

void Overflow::note_freed(const Block& block) noexcept {
  const Record record = records_.extract(block.address).mapped();
  // Each peak ends with a free. One that ends with the free of a misplaced block is made by its copy.
  if (!record.is_misplaced) most_needed_ = std::max(most_needed_, hot_.live + cold_.live);
  (record.is_cold ? cold_ : hot_).subtract(block, record);
  swing_.begin = std::min(swing_.begin, live_on_host());
}

void Overflow::mark_cold(const Block& block) {
  Record& record = records_.at(block.address);
  if (record.is_cold) return;
  record.is_cold = true;
  hot_.subtract(block, record);
  cold_.add(block, record);
  // The block has raised the step's peak only if that came after it.
  step_.live = std::max(hot_.live, excess(step_.live, block.size));
  step_.on_host = std::max(hot_.on_host, excess(step_.on_host, record.on_host));
  if (record.step == context_.marked_steps)
    step_.before_marked = std::min(step_.before_marked.value_or(SIZE_MAX), record.peak_before);
}

void Overflow::mark_step() {
  peaks_[context_.marked_steps % kStepsRemembered] = step_.peak();
  steps_on_host_ += step_.on_host > 0 ? 1 : 0;
  step_ = {.live = hot_.live};
  marked_length_ = context_.allocations - std::exchange(marked_at_, context_.allocations);
}

void Overflow::report(Stats& stats) const {
  stats.needed = std::max(most_needed_, hot_.live + cold_.live);
  stats.cold = cold_.live;
  stats.cold_on_host = cold_.on_host;
  stats.hot_on_host = hot_.on_host;
  stats.steps_on_host = steps_on_host_ + (step_.on_host > 0 ? 1 : 0);
}

// Where blocks belong

std::size_t Overflow::need(std::size_t steps) const {
  std::size_t highest = 0;
  std::size_t second = 0;
  for (std::size_t step = excess(context_.marked_steps, steps); step < context_.marked_steps; ++step) {
    const std::size_t peak = peaks_[step % kStepsRemembered];
    second = std::max(second, std::min(highest, peak));
    highest = std::max(highest, peak);
  }
  return std::max(context_.marked_steps > 1 ? second : highest, step_.peak()) + waste_ + cold_.on_device();
}

// Cold blocks leave only once the peak does not fit at all, and come back only within the margin, so none goes to and
// fro.
std::vector<MisplacedBlock> Overflow::misplaced(std::span<const Block* const> blocks) {
  std::vector<MisplacedBlock> chosen;
  if (need(kStepsOfHabit) >= capacity()) chosen = to_evict(blocks);
  if (chosen.empty()) chosen = to_bring_back(blocks);
  for (const MisplacedBlock& block : chosen) records_.at(reinterpret_cast<Address>(block.pointer)).is_misplaced = true;
  return chosen;
}

// The last blocks go first, since neighbours free whole extents. One that is larger than what is still to go waits, in
// case smaller ones will do.
std::vector<MisplacedBlock> Overflow::to_evict(std::span<const Block* const> blocks) const {
  const Quota& quota = context_.memory.quota;
  std::size_t room = quota.overflow_room(Tier::host) + excess(quota.on_host().current(), live_on_host());
  std::size_t over = need(kStepsOfHabit) + margin() - capacity();
  std::vector<MisplacedBlock> chosen;
  const Block* smallest_left = nullptr;
  for (std::size_t index = blocks.size(); index-- > 0;) {
    const Block* block = blocks[index];
    const Record& record = records_.at(block->address);
    if (!record.is_cold || record.on_host > 0 || block->size <= kLargestScalar) continue;
    if (block->size <= std::min(over, room)) {
      chosen.push_back(name(*block, true));
      over -= block->size;
      room -= block->size;
    } else if (smallest_left == nullptr || block->size < smallest_left->size) {
      smallest_left = block;
    }
  }
  if (over > 0 && smallest_left != nullptr && smallest_left->size <= room) chosen.push_back(name(*smallest_left, true));
  return chosen;
}

// A hot block needs only the room that there is now. A cold one has to leave room for the peak too.
std::vector<MisplacedBlock> Overflow::to_bring_back(std::span<const Block* const> blocks) const {
  std::vector<MisplacedBlock> chosen;
  std::size_t room_now = excess(capacity(), hot_.on_device() + cold_.on_device() + waste_);
  std::size_t room_at_peak = excess(capacity(), need(kStepsRemembered) + margin());
  for (const Block* block : blocks) {
    const Record& record = records_.at(block->address);
    if (record.on_host == 0 || block->size > (record.is_cold ? std::min(room_now, room_at_peak) : room_now)) continue;
    chosen.push_back(name(*block, record.is_cold));
    room_now -= record.on_host;
    if (record.is_cold) room_at_peak -= record.on_host;
  }
  return chosen;
}

// Host pages are slow to create, so a job that overflows in every step keeps them, with as many again for its gaps.
std::optional<std::size_t> Overflow::review() {
  const std::uint64_t step =
      std::max<std::uint64_t>(context_.marked_steps > 0 ? marked_length_ : context_.step, kShortestStep);
  if (context_.allocations - reviewed_at_ < 2 * step) return std::nullopt;
  reviewed_at_ = context_.allocations;
  const std::size_t live = live_on_host();
  return live + 2 * std::exchange(swing_, {live, live}).size();
}

}  // namespace warmalloc::internal
