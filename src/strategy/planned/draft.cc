#include "strategy/planned/draft.h"

#include <algorithm>

#include "placement/packer.h"
#include "placement/plan_checker.h"

namespace warmalloc::internal {
namespace {

// A block that lives into the next step, such as an output, is live beside its successor. The plan then spans two
// steps, so that each has a slot.
std::size_t rounds_needed(const Step& step) { return (step.longest_lifetime() + step.period - 1) / step.period; }

// The last `rounds` steps as they ran, turned so as to start where live memory is lowest.
Draft recent_rounds(const History& history, const Step& step, std::size_t rounds) {
  Draft draft;
  const std::size_t length = rounds * step.period;
  for (std::size_t index = 0; index < length; ++index) {
    const History::Request& latest = history[history.end() - step.period + index % step.period];
    const Address address = length <= history.size() ? history[history.end() - length + index].address : 0;
    const std::size_t lifetime = step.lifetimes[index % step.period];
    draft.entries.push_back({latest.size, lifetime != 0 ? address : 0, lifetime, latest.live_before});
  }
  const auto lowest = std::min_element(draft.entries.begin(), draft.entries.end(),
                                       [](const auto& a, const auto& b) { return a.live_before < b.live_before; });
  draft.next = (draft.entries.end() - lowest) % length;
  std::rotate(draft.entries.begin(), lowest, draft.entries.end());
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

}  // namespace

std::optional<Draft> draft_as_seen(const History& history, const Step& step, std::size_t alignment) {
  // Blocks without a slot need memory beside the plan's, and best fit will have left none.
  if (step.irregular() > 0) return std::nullopt;
  for (std::size_t rounds = rounds_needed(step); rounds <= Step::kMaxRounds && rounds * step.period <= step.coverage;
       ++rounds) {
    if (Draft draft = recent_rounds(history, step, rounds); passes_check(draft, alignment)) return draft;
  }
  return std::nullopt;
}

std::optional<Draft> draft_packed(const History& history, const Step& step, std::size_t alignment,
                                  absl::FunctionRef<std::optional<Address>(std::size_t)> place) {
  Draft draft = recent_rounds(history, step, rounds_needed(step));
  const std::vector<Tenancy> blocks = tenancies(draft);
  const Packing packing = pack(blocks, draft.entries.size());
  const std::optional<Address> base = place(packing.height);
  if (!base) return std::nullopt;
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    draft.entries[blocks[index].birth].address = *base + packing.offsets[index];
  }
  return passes_check(draft, alignment) ? std::optional(std::move(draft)) : std::nullopt;
}

}  // namespace warmalloc::internal
