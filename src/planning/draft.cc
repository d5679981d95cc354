#include "planning/draft.h"

#include <algorithm>

#include "placement/packer.h"
#include "placement/plan_checker.h"
#include "planning/tuning.h"

namespace warmalloc::internal {
namespace {

// A block that lives into the next step, such as an output, is live beside its successor. The plan then spans two
// steps, so that each has a slot.
std::size_t steps_in_round(const Step& step) { return (step.longest_lifetime() + step.period - 1) / step.period; }

// The last `steps` steps as they ran, turned so as to start where live memory is lowest.
Draft recent_steps(Snapshot history, const Step& step, std::size_t steps) {
  Draft draft;
  const std::size_t length = steps * step.period;
  for (std::size_t index = 0; index < length; ++index) {
    const Request& latest = history.last(step.period)[index % step.period];
    const Address address = length <= history.size() ? history.last(length)[index].address : latest.address;
    draft.entries.push_back({latest.size, address, step.lifetimes[index % step.period], latest.live_before});
  }
  const auto lowest = std::ranges::min_element(draft.entries, {}, &Plan::Entry::live_before);
  draft.next = (draft.entries.end() - lowest) % length;
  std::rotate(draft.entries.begin(), lowest, draft.entries.end());
  return draft;
}

std::vector<Buffer> buffers_of(const Draft& draft) {
  std::vector<Buffer> blocks;
  blocks.reserve(draft.entries.size());
  for (const Plan::Entry& entry : draft.entries) blocks.push_back({entry.size, blocks.size(), entry.lifetime});
  return blocks;
}

bool passes_check(const Draft& draft, std::size_t alignment) {
  std::vector<std::size_t> addresses;
  addresses.reserve(draft.entries.size());
  for (const Plan::Entry& entry : draft.entries) addresses.push_back(entry.address);
  return is_sound(buffers_of(draft), addresses, draft.entries.size(), alignment);
}

// The bytes of the extents that the draft's blocks and the lasting ones would lie in.
std::size_t footprint(const Draft& draft, const Site& site) {
  std::vector<Range> blocks = site.lasting.ranges();
  for (const Plan::Entry& entry : draft.entries) blocks.push_back(entry.slot());
  std::ranges::sort(blocks, {}, &Range::begin);
  RangeSet extents;
  for (const Range block : blocks) {
    const auto above = std::ranges::upper_bound(site.origins, block.begin);
    const Address origin = above != site.origins.begin() ? *std::prev(above) : 0;
    const auto line_below = [&](Address address) { return address - (address - origin) % site.extent_size; };
    extents.append({line_below(block.begin), line_below(block.end + site.extent_size - 1)});
  }
  return extents.count({0, SIZE_MAX});
}

// The site's gaps, laid end to end for the packer with walls between them. Those of at most `narrow` bytes come first,
// in ascending order so that the lowest fit is the best fit. The widest follows, so the others are not reached.
class Shelf {
 public:
  Shelf(std::vector<Range> gaps, std::size_t narrow) {
    std::erase_if(gaps, [](Range gap) { return gap.size() <= kLargestSmall; });
    std::ranges::sort(gaps, {}, [](Range gap) { return std::pair(gap.size(), gap.begin); });
    std::reverse(std::ranges::upper_bound(gaps, narrow, {}, &Range::size), gaps.end());
    for (const Range gap : gaps) {
      pieces_.push_back({end_, gap});
      end_ += gap.size() + kWall;
      walls_.append({end_ - kWall, end_});
    }
    by_address_ = pieces_;
    std::ranges::sort(by_address_, {}, [](const Piece& piece) { return piece.gap.begin; });
  }

  const RangeSet& walls() const { return walls_; }
  bool holds(const Packing& packing) const { return packing.height < end_; }

  Address address_of(std::size_t offset) const {
    const Piece& piece = *std::prev(std::ranges::upper_bound(pieces_, offset, {}, &Piece::offset));
    return piece.gap.begin + (offset - piece.offset);
  }

  // `address` lies in a gap.
  std::size_t offset_of(Address address) const {
    const Piece& piece =
        *std::ranges::upper_bound(by_address_, address, {}, [](const Piece& it) { return it.gap.end; });
    return piece.offset + (address - piece.gap.begin);
  }

 private:
  static constexpr std::size_t kWall = 512;  // A multiple of every alignment.

  struct Piece {
    std::size_t offset = 0;
    Range gap;
  };

  std::vector<Piece> pieces_;
  std::vector<Piece> by_address_;
  RangeSet walls_;
  std::size_t end_ = 0;
};

}  // namespace

std::size_t requests_to_trough(Snapshot history, const Step& step) {
  const Snapshot latest = history.last(step.period);
  const auto [lowest, highest] = std::ranges::minmax(latest, {}, &Request::live_before);
  const std::size_t low_enough = lowest.live_before + (highest.live_before - lowest.live_before) / kTroughPart;
  return std::ranges::find_if(latest, [&](const Request& it) { return it.live_before <= low_enough; }) - latest.begin();
}

std::optional<Draft> draft_as_seen(Snapshot history, const Step& step, std::size_t alignment) {
  for (std::size_t steps = steps_in_round(step); steps <= Step::kMaxStepsLived && steps * step.period <= step.coverage;
       ++steps) {
    Draft draft = recent_steps(history, step, steps);
    if (passes_check(draft, alignment)) return draft;
  }
  return std::nullopt;
}

std::size_t footprint_as_seen(Snapshot history, const Step& step, const Site& site) {
  return footprint(recent_steps(history, step, steps_in_round(step)), site);
}

// A narrow gap lies mostly in extents that lasting blocks hold anyway. Filling a wide one saves moving its extents, but
// is a waste if the step's largest blocks need as much again elsewhere. So a few choices get a quick try, and the best
// a thorough one.
std::optional<Draft> draft_packed(Snapshot history, const Step& step, const Site& site, std::size_t alignment,
                                  std::size_t most_bytes) {
  const Draft as_seen = recent_steps(history, step, steps_in_round(step));
  const std::size_t circle = as_seen.entries.size();
  struct Try {
    Draft draft;
    std::size_t narrow = 0;
    std::size_t height = 0;
    std::size_t footprint = SIZE_MAX;
  };
  const auto attempt = [&](std::size_t narrow, std::size_t good_height) {
    const Shelf shelf(site.gaps, narrow);
    std::vector<Buffer> blocks = buffers_of(as_seen);
    for (const auto& [address, age] : site.stragglers) {
      if (age <= circle) blocks[(as_seen.next + circle - age) % circle].offset = shelf.offset_of(address);
    }
    const Packing packing = pack(blocks, circle, shelf.walls(), good_height);
    Try result{as_seen, narrow, packing.height};
    if (!shelf.holds(packing)) return result;
    for (std::size_t index = 0; index < circle; ++index)
      result.draft.entries[index].address = shelf.address_of(packing.offsets[index]);
    result.footprint = footprint(result.draft, site);
    return result;
  };

  const std::size_t least = peak_load(buffers_of(as_seen), circle) + site.lasting.count({0, SIZE_MAX});
  const std::size_t negligible = least / kNegligiblePart;
  Try best;
  for (const std::size_t narrow : kNarrowGaps) {
    if (best.footprint <= least + negligible) break;
    if (Try next = attempt(narrow, SIZE_MAX); next.footprint < excess(best.footprint, negligible))
      best = std::move(next);
  }
  if (best.footprint == SIZE_MAX) return std::nullopt;
  if (const std::size_t waste = excess(best.footprint, least + negligible); waste > 0) {
    if (Try next = attempt(best.narrow, excess(best.height, waste)); next.footprint < best.footprint)
      best = std::move(next);
  }
  if (best.footprint > most_bytes || !passes_check(best.draft, alignment)) return std::nullopt;
  return std::move(best.draft);
}

}  // namespace warmalloc::internal
