#include "explain/diagnosis.h"

#include <algorithm>
#include <cstddef>

#include "support/format.h"

namespace warmalloc::internal {
namespace {

using Cause = OutOfMemory::Cause;

// The last request usually misses by very little, so that almost any part would have made room for it. A part is blamed
// only if it is also this many percent of the job's memory. Growth needs less, since it will not stop.
constexpr std::size_t kNotablePercent = 10;
constexpr std::size_t kNotableGrowthPercent = 1;
// So many blocks in one group that holds most of the live memory look like a collection.
constexpr std::size_t kManyBlocks = 8;

struct Suspect {
  Culprit culprit;
  std::size_t bytes;
};

bool is_refusal(const Survey& survey, Cause cause) {
  return survey.figures.request != 0 && survey.figures.cause == cause;
}

std::size_t capacity(const Survey& survey) {
  const OutOfMemory::Details& figures = survey.figures;
  const std::size_t card = excess(figures.device_total, survey.headroom);
  return (figures.limit != 0 ? std::min(figures.limit, card) : card) + survey.on_host;
}

// By how much the request missed.
std::size_t shortfall(const Survey& survey) {
  const OutOfMemory::Details& figures = survey.figures;
  std::size_t room = excess(figures.device_free, survey.headroom);
  if (figures.limit != 0) room = std::min(room, excess(figures.limit, figures.reserved));
  return excess(figures.request, room);
}

// What is held to no purpose and could have served the request: growth first, and then the largest.
std::vector<Suspect> find_suspects(const Survey& survey, const Explanation& findings) {
  const MemoryAccount& account = findings.account;
  std::vector<Suspect> suspects = {{Culprit::pools_idle, account.pools_idle},
                                   {Culprit::pending, account.pending},
                                   {Culprit::pinned, account.pinned}};
  // Until a request is refused, a cache is only doing its job.
  if (survey.figures.request != 0) {
    suspects.push_back({Culprit::other_streams, account.other_streams});
    suspects.push_back({Culprit::idle, account.idle});
  }
  if (!is_refusal(survey, Cause::limit)) suspects.push_back({Culprit::outside, account.outside});

  const auto is_slight = [&](std::size_t bytes, std::size_t percent) {
    return bytes == 0 || bytes < capacity(survey) / 100 * percent;
  };
  std::erase_if(suspects, [&](const Suspect& suspect) { return is_slight(suspect.bytes, kNotablePercent); });
  std::ranges::sort(suspects, {}, [](const Suspect& it) { return std::pair(SIZE_MAX - it.bytes, it.culprit); });
  const std::size_t grown = findings.growth.bytes;
  if (!findings.growth.may_be_layers && !is_slight(grown, kNotableGrowthPercent)) {
    const bool suffices = grown >= shortfall(survey);
    suspects.insert(suffices ? suspects.begin() : suspects.end(), {Culprit::growth, grown});
  }
  return suspects;
}

Culprit find_culprit(const Survey& survey, const std::vector<Suspect>& suspects) {
  if (survey.figures.request == 0) return suspects.empty() ? Culprit::none : suspects.front().culprit;
  if (survey.figures.request > capacity(survey)) return Culprit::request;
  if (survey.figures.lacks_addresses) return Culprit::addresses;
  std::size_t bytes = 0;
  for (const Suspect& suspect : suspects) bytes += suspect.bytes;
  return !suspects.empty() && bytes >= shortfall(survey) ? suspects.front().culprit : Culprit::live;
}

// For memory that is free but could not be put to use.
const char* remedy_for_cache(const Survey& survey, Culprit culprit) {
  if (survey.capture_open) return "empty_cache before the capture, since nothing is released during it";
  if (survey.strategy != Strategy::planned) {
    return "FLAGS_warmalloc_strategy=planned, which can put scattered free memory to use";
  }
  if (!survey.page_moves) return "FLAGS_warmalloc_page_moves=1 or empty_cache, to put scattered free memory to use";
  if (culprit == Culprit::pinned) return "making long-lived blocks before the loop, or moving them to the host";
  if (culprit == Culprit::other_streams) return "using fewer streams, or synchronising them before the request";
  return "empty_cache, or a smaller reserve";
}

const char* remedy(const Survey& survey, Culprit culprit) {
  switch (culprit) {
    case Culprit::growth:
      return "dropping what each step keeps, such as a list of outputs, or a loss summed without .item()";
    case Culprit::pools_idle:
      return "deleting the graphs and pools that are no longer needed, or letting graphs share one pool";
    case Culprit::pending:
      if (survey.pending_is_mostly_open()) return "deleting the shared tensors in the processes that received them";
      return survey.capture_open ? "synchronising before the capture, since nothing is waited for during it"
                                 : "synchronising the streams passed to record_stream more often";
    case Culprit::outside:
      return "finding who else uses the card with `warmalloc watch`, or claiming memory first with reserve()";
    default: return remedy_for_cache(survey, culprit);
  }
}

void advise_on_live_blocks(const Explanation& findings, std::vector<std::string>& advice) {
  const std::size_t live = findings.account.live + findings.account.pools_live;
  if (!findings.groups.empty()) {
    const BlockGroup& largest = findings.groups.front();
    if (largest.count >= kManyBlocks && largest.bytes > live / 2) {
      advice.push_back("checking that all " + std::to_string(largest.count) + " blocks of the largest group, " +
                       format_bytes(largest.bytes) + ", have to be kept");
    }
  }
  advice.emplace_back("a smaller batch or activation checkpointing");
  if (findings.growth.may_be_layers && findings.growth.bytes >= live / 100 * kNotablePercent) {
    advice.emplace_back("looking for a leak, if the blocks that pile up come from steps and not from layers");
  }
}

}  // namespace

Diagnosis diagnose(const Survey& survey, const Explanation& findings) {
  const std::vector<Suspect> suspects = find_suspects(survey, findings);
  Diagnosis diagnosis{find_culprit(survey, suspects), {}};
  std::vector<std::string>& advice = diagnosis.advice;
  if (diagnosis.culprit == Culprit::addresses) {
    advice.emplace_back("a higher `ulimit -v`, or FLAGS_warmalloc_strategy=auto_growth, which needs fewer addresses");
    return diagnosis;
  }
  if (diagnosis.culprit == Culprit::request) {
    advice.emplace_back("checking the shapes and the batch size behind the request");
  } else {
    if (diagnosis.culprit == Culprit::live) advise_on_live_blocks(findings, advice);
    for (const Suspect& suspect : suspects) {
      const char* idea = remedy(survey, suspect.culprit);
      if (std::ranges::find(advice, idea) == advice.end()) advice.emplace_back(idea);
    }
  }
  if (survey.figures.request > survey.figures.device_total) return diagnosis;
  if (is_refusal(survey, Cause::limit)) {
    advice.emplace_back(
        "a higher limit (FLAGS_gpu_memory_limit_mb, CUDA_DEVICE_MEMORY_LIMIT, set_limit or PyTorch's memory fraction)");
  }
  if (is_refusal(survey, Cause::headroom)) advice.emplace_back("a smaller FLAGS_warmalloc_headroom");
  return diagnosis;
}

}  // namespace warmalloc::internal
