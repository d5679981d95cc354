#include "explain/explain.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "explain/account.h"
#include "explain/diagnosis.h"
#include "explain/groups.h"
#include "explain/growth.h"
#include "explain/text.h"

namespace warmalloc {

const char* to_string(Culprit culprit) noexcept {
  switch (culprit) {
    case Culprit::none: return "none";
    case Culprit::request: return "request";
    case Culprit::addresses: return "addresses";
    case Culprit::growth: return "growth";
    case Culprit::live: return "live";
    case Culprit::pools_idle: return "pools_idle";
    case Culprit::pending: return "pending";
    case Culprit::pinned: return "pinned";
    case Culprit::other_streams: return "other_streams";
    case Culprit::idle: return "idle";
    case Culprit::outside: return "outside";
  }
  return "unknown";
}

namespace internal {
namespace {

// The groups' own counts are sharper, since among all blocks some merely pass from the last step into the next. But
// blocks of changing sizes are spread over groups that each miss many steps.
Growth total_growth(const std::vector<BlockGroup>& groups, const Growth& of_all_blocks) {
  Growth total;
  for (const BlockGroup& group : groups) {
    total.steps = std::max(total.steps, group.growth.steps);
    total.bytes += group.growth.bytes;
  }
  return of_all_blocks.steps > total.steps + 1 ? of_all_blocks : total;
}

// The layers of a first forward pass look like steps if each keeps little, as under activation checkpointing. Two
// things give them away: the refused request, for the logits, is unlike any of theirs, and the weights hold more than
// they do.
bool were_layers(const Explanation& findings, const GrowthFinder& finder) {
  return findings.request / 2 > finder.largest_request() && findings.growth.bytes < findings.account.live / 2;
}

}  // namespace

Explanation explain(const Survey& survey, const FrameworkNotes& notes) {
  const Inventory inventory = take_inventory(survey, notes.segments);
  const GrowthFinder finder(survey.log);

  Explanation explanation;
  explanation.device = survey.figures.device;
  explanation.request = survey.figures.request;
  explanation.account = inventory.account;
  explanation.groups = group_blocks(inventory.live_blocks, notes.origins, finder);
  explanation.growth = total_growth(explanation.groups, finder.growth_of(inventory.live_blocks));
  if (were_layers(explanation, finder)) {
    explanation.growth = {};
    for (BlockGroup& group : explanation.groups) group.growth = {};
  }
  Diagnosis diagnosis = diagnose(survey, explanation);
  explanation.culprit = diagnosis.culprit;
  explanation.advice = std::move(diagnosis.advice);
  explanation.text = to_text(survey, explanation);
  return explanation;
}

}  // namespace internal
}  // namespace warmalloc
