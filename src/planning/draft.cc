#include "planning/draft.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "placement/packer.h"
#include "placement/plan_checker.h"

namespace warmalloc::internal {
namespace {

// A block that lives into the next step, such as an output, is live beside its successor. The plan then spans two
// steps, so that each has a slot.
std::size_t rounds_needed(const Step& step) { return (step.longest_lifetime() + step.period - 1) / step.period; }

// The last `rounds` steps as they ran, turned so as to start where live memory is lowest.
Draft recent_rounds(Snapshot history, const Step& step, std::size_t rounds) {
  Draft draft;
  const std::size_t length = rounds * step.period;
  for (std::size_t index = 0; index < length; ++index) {
    const Request& latest = history.last(step.period)[index % step.period];
    const Address address = length <= history.size() ? history.last(length)[index].address : 0;
    const std::size_t lifetime = step.lifetimes[index % step.period];
    draft.entries.push_back({latest.size, lifetime != 0 ? address : 0, lifetime, latest.live_before});
  }
  const auto lowest = std::ranges::min_element(draft.entries, {}, &Plan::Entry::live_before);
  draft.next = (draft.entries.end() - lowest) % length;
  std::ranges::rotate(draft.entries, lowest);
  return draft;
}

std::vector<Tenancy> tenancies(const Draft& draft) {
  std::vector<Tenancy> blocks;
  for (std::size_t index = 0; index < draft.entries.size(); ++index) {
    const Plan::Entry& entry = draft.entries[index];
    if (entry.lifetime != 0) blocks.push_back({entry.size, index, entry.lifetime});
  }
  return blocks;
}

bool passes_check(const Draft& draft, std::size_t alignment) {
  std::vector<std::size_t> addresses;
  for (const Plan::Entry& entry : draft.entries) {
    if (entry.address != 0) addresses.push_back(entry.address);
  }
  return is_sound(tenancies(draft), addresses, draft.entries.size(), alignment);
}

// Some of a site's gaps, laid end to end for the packer, the widest last.
class Layout {
 public:
  // Takes the widest gap, and of the others those that cost at most `most_unpaid` bytes to keep mapped. Of the rest it
  // takes only the ends, which share an extent with a lasting block.
  Layout(const Site& site, std::optional<std::size_t> most_unpaid) {
    for (const Range extent : site.extents) {
      if (site.lasting.overlaps(extent)) paid_.append(extent);
    }
    const Range widest = *std::ranges::max_element(site.gaps, {}, &Range::size);
    std::vector<Range> pieces;
    for (const Range gap : site.gaps) {
      if (gap.begin == widest.begin || !most_unpaid) continue;
      if (unpaid(gap) <= *most_unpaid) {
        pieces.push_back(gap);
        continue;
      }
      RangeSet middle;
      paid_.for_each_gap(gap, [&](Range part) { middle.append(part); });
      middle.for_each_gap(gap, [&](Range part) { pieces.push_back(part); });
    }
    for (const Site::Straggler& straggler : site.stragglers) pieces.push_back(straggler.range);
    // The lowest fit is then the best fit, and the gaps that cost most are filled last.
    std::ranges::sort(pieces, {}, [](Range piece) { return std::pair(piece.size(), piece.begin); });
    std::erase_if(pieces, [](Range piece) { return piece.size() < kSmallestLarge; });
    pieces.push_back(widest);
    for (const Range piece : pieces) {
      pieces_.push_back({end_, piece});
      paid_room_ += piece.size() - unpaid(piece);
      end_ += piece.size() + kWall;
      walls_.append({end_ - kWall, end_});
    }
  }

  const RangeSet& walls() const { return walls_; }
  // How much of it lies in extents that are paid for.
  std::size_t paid_room() const { return paid_room_; }
  bool holds(const Packing& packing) const { return packing.height < end_; }

  // The draft's blocks, with the stragglers held in place.
  std::vector<Tenancy> blocks(const Draft& draft, const Site& site) const {
    absl::flat_hash_map<Address, std::size_t> offsets;
    for (const Piece& piece : pieces_) offsets[piece.range.begin] = piece.offset;
    std::vector<Tenancy> blocks = tenancies(draft);
    const std::size_t length = draft.entries.size();
    for (const auto& [range, age] : site.stragglers) {
      const auto block = std::ranges::lower_bound(blocks, (draft.next + length - age) % length, {}, &Tenancy::birth);
      if (block != blocks.end() && block->size == range.size()) block->offset = offsets.at(range.begin);
    }
    return blocks;
  }

  Address address_of(std::size_t offset) const {
    const Piece& piece = *std::prev(std::ranges::upper_bound(pieces_, offset, {}, &Piece::offset));
    return piece.range.begin + (offset - piece.offset);
  }

  // The memory that the packing needs, beyond what lasting blocks hold anyway.
  std::size_t cost(const Site& site, std::span<const Tenancy> blocks, const Packing& packing) const {
    std::vector<Range> slots;
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      const Address address = address_of(packing.offsets[index]);
      slots.push_back({address, address + blocks[index].size});
    }
    std::ranges::sort(slots, {}, &Range::begin);
    RangeSet needed;
    for (const Range slot : slots) needed.append(slot);
    const RangeSet used = needed;
    for (const Range extent : site.extents) {
      if (used.overlaps(extent)) needed.add(extent);
    }
    std::size_t bytes = 0;
    for (const Range range : needed.ranges()) bytes += unpaid(range);
    return bytes;
  }

 private:
  static constexpr std::size_t kWall = 512;  // A multiple of every alignment.

  struct Piece {
    std::size_t offset = 0;
    Range range;
  };

  std::size_t unpaid(Range range) const {
    std::size_t bytes = 0;
    paid_.for_each_gap(range, [&](Range part) { bytes += part.size(); });
    return bytes;
  }

  RangeSet paid_;
  std::vector<Piece> pieces_;
  RangeSet walls_;
  std::size_t end_ = 0;
  std::size_t paid_room_ = 0;
};

}  // namespace

std::size_t requests_to_trough(Snapshot history, const Step& step) {
  const Snapshot round = history.last(step.period);
  const auto [lowest, highest] = std::ranges::minmax(round, {}, &Request::live_before);
  const std::size_t low_enough = lowest.live_before + (highest.live_before - lowest.live_before) / kTroughPart;
  return std::ranges::find_if(round, [&](const Request& it) { return it.live_before <= low_enough; }) - round.begin();
}

std::size_t planned_peak(Snapshot history, const Step& step) {
  const Draft draft = recent_rounds(history, step, rounds_needed(step));
  return peak_load(tenancies(draft), draft.entries.size());
}

std::optional<Draft> draft_as_seen(Snapshot history, const Step& step, std::size_t alignment) {
  // Blocks without a slot need memory beside the plan's, and best fit will have left none.
  if (step.irregular() > 0) return std::nullopt;
  for (std::size_t rounds = rounds_needed(step); rounds <= Step::kMaxRounds && rounds * step.period <= step.coverage;
       ++rounds) {
    Draft draft = recent_rounds(history, step, rounds);
    for (Plan::Entry& entry : draft.entries) {
      if (entry.address == 0) entry.lifetime = 0;
    }
    if (!tenancies(draft).empty() && passes_check(draft, alignment)) return draft;
  }
  return std::nullopt;
}

// A narrow gap is mostly paid for, and a wide one saves moving its extents, but each leaves a remainder that no block
// fits. Which are worth filling depends on the job, so a few choices get a quick try, and the best a thorough one.
std::optional<Draft> draft_packed(Snapshot history, const Step& step, const Site& site, std::size_t alignment,
                                  std::size_t most_bytes, const Tuning& tuning) {
  if (site.gaps.empty()) return std::nullopt;
  Draft draft = recent_rounds(history, step, rounds_needed(step));
  const std::vector<Tenancy> blocks = tenancies(draft);
  const std::size_t circle = draft.entries.size();
  const std::size_t floor = peak_load(blocks, circle);
  const std::size_t negligible = floor / kNegligiblePart;

  std::vector<std::optional<std::size_t>> choices = {std::nullopt};
  if (tuning.pack_between_survivors) choices = {SIZE_MAX, 16 * tuning.extent, 4 * tuning.extent, tuning.extent, 0};
  struct Choice {
    Layout layout;
    Packing packing;
    std::size_t cost = 0;
  };
  std::optional<Choice> best;
  for (const auto most_unpaid : choices) {
    Layout layout(site, most_unpaid);
    Packing packing = pack_once(layout.blocks(draft, site), circle, layout.walls());
    if (!layout.holds(packing)) continue;
    const std::size_t cost = layout.cost(site, blocks, packing);
    if (!best || cost + negligible < best->cost) best = {std::move(layout), std::move(packing), cost};
  }
  if (!best) return std::nullopt;

  const std::size_t waste = excess(best->cost + best->layout.paid_room(), floor + negligible);
  if (waste > 0) {
    const Layout& layout = best->layout;
    Packing packing = pack(layout.blocks(draft, site), circle, layout.walls(), excess(best->packing.height, waste));
    if (const std::size_t cost = layout.cost(site, blocks, packing); cost < best->cost) {
      best->packing = std::move(packing);
      best->cost = cost;
    }
  }
  if (best->cost > most_bytes) return std::nullopt;
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    draft.entries[blocks[index].birth].address = best->layout.address_of(best->packing.offsets[index]);
  }
  return passes_check(draft, alignment) ? std::optional(std::move(draft)) : std::nullopt;
}

}  // namespace warmalloc::internal
