#include "options/strategy_flags.h"

#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "warmalloc/errors.h"

namespace warmalloc::internal {
namespace {

// What one flag says. It may select a strategy, and it may tolerate others that a firmer flag selects.
struct Vote {
  const char* flag;
  std::optional<Strategy> selects;
  std::optional<Strategy> tolerates_all_but;

  bool accepts(Strategy strategy) const {
    return strategy == selects || (tolerates_all_but && strategy != tolerates_all_but);
  }
};

// The firmest comes first.
std::vector<Vote> collect_votes(const Flags& flags) {
  const auto named = read_flag<syntax::StrategyName>(flags, kStrategyFlag);
  const auto use_async = read_flag<syntax::Boolean>(flags, kPaddleAsyncFlag);
  const auto use_v2 = read_flag<syntax::Boolean>(flags, kPaddleV2Flag);
  const auto family = flags.find(kPaddleFamilyFlag);
  if (family != flags.end() && canonical_word(trim(family->second)) != "auto_growth") {
    throw_bad_value(kPaddleFamilyFlag, family->second,
                    absl::StrFormat("auto_growth alone; %s selects the other strategies", kStrategyFlag));
  }

  std::vector<Vote> votes;
  if (named) votes.push_back({kStrategyFlag, named, {}});
  if (use_async == true) votes.push_back({kPaddleAsyncFlag, Strategy::cuda_malloc_async, {}});
  if (use_v2 == true) votes.push_back({kPaddleV2Flag, Strategy::auto_growth_v2, {}});
  if (use_v2 == false) votes.push_back({kPaddleV2Flag, Strategy::auto_growth, Strategy::auto_growth_v2});
  // To Paddle, V2 and the async allocator are variants of auto_growth.
  if (family != flags.end()) votes.push_back({kPaddleFamilyFlag, Strategy::auto_growth, Strategy::planned});
  if (use_async == false) votes.push_back({kPaddleAsyncFlag, {}, Strategy::cuda_malloc_async});
  return votes;
}

}  // namespace

std::optional<Decision<Strategy>> select_strategy(const Flags& flags) {
  const std::vector<Vote> votes = collect_votes(flags);
  if (votes.empty() || !votes.front().selects) return std::nullopt;

  const char* winner = votes.front().flag;
  const Strategy strategy = *votes.front().selects;
  for (const Vote& vote : votes) {
    if (vote.accepts(strategy)) continue;
    throw Error(
        ErrorCode::invalid_option,
        absl::StrFormat("%s=%s selects %s, which conflicts with %s=%s; unset one of them. %s alone is enough, "
                        "and accepts %s",
                        winner, printable(flags.at(winner)), to_string(strategy), vote.flag,
                        printable(flags.at(vote.flag)), kStrategyFlag, std::string(syntax::StrategyName::kAccepts)));
  }
  return Decision<Strategy>{strategy, winner};
}

}  // namespace warmalloc::internal
