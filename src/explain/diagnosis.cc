#include "explain/diagnosis.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "support/format.h"

namespace warmalloc::internal {
namespace {

using Cause = OutOfMemory::Cause;

// The last request usually misses by very little, so that almost any part would have made room for it. A part is blamed
// only if it is also this many percent of the job's memory. Growth needs less, since it will not stop.
constexpr std::size_t kNotablePercent = 10;
constexpr std::size_t kNotableGrowthPercent = 1;
// What no batch size changes is to blame once it is this many percent of what the job can have.
constexpr std::size_t kNearlyAllPercent = 90;
// So many blocks in one group that holds most of the live memory look like a collection.
constexpr std::size_t kManyBlocks = 8;

constexpr const char* kSmallerBatchIfItHelps = "a smaller batch or shorter sequences, if the blocks grow with those";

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

// What could still be reserved.
std::size_t room(const Survey& survey) {
  const OutOfMemory::Details& figures = survey.figures;
  const std::size_t on_card = excess(figures.device_free, survey.headroom);
  return figures.limit != 0 ? std::min(on_card, excess(figures.limit, figures.reserved)) : on_card;
}

// By how much the request missed.
std::size_t shortfall(const Survey& survey) { return excess(survey.figures.request, room(survey)); }

// Of all that the job can have, beside what others hold.
std::size_t percent_of_usable(const Survey& survey, std::size_t percent) {
  return (survey.figures.reserved + survey.on_host + room(survey)) / 100 * percent;
}

bool is_in_pass(const FrameworkNotes& notes) {
  return notes.activity == Activity::forward || notes.activity == Activity::evaluation ||
         notes.activity == Activity::backward;
}

// How far the step that is under way has risen above the peak of the marked steps before it.
std::size_t rise_of_this_step(const Survey& survey) {
  const RequestLog& log = survey.log;
  if (log.marks.empty() || survey.figures.request == 0) return 0;
  return excess(log.live_now, log.peak(0, log.marks.back()));
}

// What is held to no purpose and could have served the request: growth first, and then the largest.
std::vector<Suspect> find_suspects(const Survey& survey, const Explanation& findings) {
  const MemoryAccount& account = findings.account;
  std::vector<Suspect> suspects = {{Culprit::pools_idle, account.pools_idle},
                                   {Culprit::pending, account.pending},
                                   {Culprit::pinned, account.pinned},
                                   {Culprit::traceback, findings.roles.traceback},
                                   {Culprit::sent, findings.roles.sent}};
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
  // A step that has outgrown the others by more than all the growth is itself to blame.
  if (!findings.growth.may_be_layers && !is_slight(grown, kNotableGrowthPercent) &&
      grown >= rise_of_this_step(survey)) {
    const bool suffices = grown >= shortfall(survey);
    suspects.insert(suffices ? suspects.begin() : suspects.end(), {Culprit::growth, grown});
  }
  return suspects;
}

// Whether the request is the next of a series of large blocks, each a little larger than the one that it replaced.
bool continues_concatenation(const Survey& survey) {
  constexpr std::size_t kLeastCopies = 5;
  std::size_t size = survey.figures.request;
  if (size < percent_of_usable(survey, kNotablePercent)) return false;
  std::size_t copies = 0;
  for (std::size_t index = survey.log.requests.size(); index-- > 0 && copies < kLeastCopies;) {
    const RequestLog::Request& earlier = survey.log.requests[index];
    if (earlier.size < size / 4 * 3) continue;
    if (earlier.size >= size || (earlier.survivor != 0) != (copies == 0)) return false;
    size = earlier.size;
    ++copies;
  }
  return copies == kLeastCopies;
}

// Which of the live blocks are to blame. It is Culprit::live unless the roles settle that.
Culprit blame_live_blocks(const Survey& survey, const FrameworkNotes& notes, const MemoryRoles& roles) {
  if (continues_concatenation(survey)) return Culprit::concatenation;
  const std::size_t nearly_all = percent_of_usable(survey, kNearlyAllPercent);
  const std::size_t state = model_state(roles, notes);
  if (state > roles.weights) {
    const bool step_is_short = notes.activity == Activity::optimizer_step && state >= roles.activations + roles.other;
    const bool can_never_fit = state > percent_of_usable(survey, 100);
    if (step_is_short || can_never_fit || state - notes.state_to_come >= nearly_all) return Culprit::model_state;
  } else if (roles.weights > roles.other) {
    const std::size_t next_weight = notes.activity == Activity::loading ? survey.figures.request : 0;
    if (roles.weights + next_weight >= nearly_all) return Culprit::weights;
  }
  if (roles.activations < std::max(roles.other, percent_of_usable(survey, kNotablePercent))) return Culprit::live;
  return notes.passes >= kManyPasses ? Culprit::many_passes : Culprit::activations;
}

std::size_t least_needed(const Survey& survey, const FrameworkNotes& notes, const Explanation& findings) {
  const MemoryRoles& roles = findings.roles;
  const std::size_t leaked = findings.growth.may_be_layers ? 0 : findings.growth.bytes;
  const std::size_t live =
      excess(findings.account.live + findings.account.pools_live, roles.traceback + roles.sent + leaked);
  return std::max(live + std::min(survey.figures.request, SIZE_MAX - live), excess(model_state(roles, notes), leaked));
}

Culprit find_culprit(const Survey& survey, const std::vector<Suspect>& suspects) {
  if (survey.figures.request == 0) return suspects.empty() ? Culprit::none : suspects.front().culprit;
  const double most = static_cast<double>(capacity(survey) - survey.on_host) * survey.memory_scaling;
  if (static_cast<double>(survey.figures.request) > most) return Culprit::request;
  if (survey.figures.lacks_addresses) return Culprit::addresses;
  std::size_t bytes = 0;
  for (const Suspect& suspect : suspects) bytes += suspect.bytes;
  return !suspects.empty() && bytes >= shortfall(survey) ? suspects.front().culprit : Culprit::live;
}

// For memory that is free but could not be put to use.
const char* remedy_for_cache(const Survey& survey, Culprit culprit) {
  if (survey.is_debugging) return "without FLAGS_warmalloc_debug, under which each large block takes whole pages";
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
    case Culprit::traceback:
      return "dropping the earlier error: retry after its `except` block, or in a notebook call "
             "traceback.clear_frames(sys.last_traceback)";
    case Culprit::sent: return "letting the other process take what is sent to it, or sending less ahead of it";
    default: return remedy_for_cache(survey, culprit);
  }
}

// Nothing says what most of the live blocks are, so this advice states its conditions, or helps to find out.
void advise_on_unknown_blocks(const FrameworkNotes& notes, const Explanation& findings,
                              std::vector<std::string>& advice) {
  if (notes.activity == Activity::loading) {
    advice.emplace_back("loading into host memory first, as with map_location='cpu', if a checkpoint is being read");
  }
  if (is_in_pass(notes)) advice.emplace_back(kSmallerBatchIfItHelps);
  if (findings.groups.empty()) return;
  const BlockGroup& largest = findings.groups.front();
  const std::size_t live = findings.account.live + findings.account.pools_live;
  if (largest.count >= kManyBlocks && std::min(largest.bytes, findings.roles.other) > live / 2) {
    advice.push_back("checking that all " + std::to_string(largest.count) + " blocks of the largest group, " +
                     format_bytes(largest.bytes) + ", have to be kept");
  }
  if (notes.roles.empty()) {
    advice.emplace_back("a smaller batch or activation checkpointing, if the live blocks are mostly activations");
  } else if (notes.origins.empty()) {
    advice.emplace_back("recording the framework's memory history, so that each group shows the line that made it");
  }
}

std::vector<std::string> advise_on_live_blocks(const Survey& survey, const FrameworkNotes& notes,
                                               const Explanation& findings, Culprit culprit) {
  std::vector<std::string> advice;
  const bool saves_activations = culprit == Culprit::activations || culprit == Culprit::many_passes;
  if (saves_activations && notes.activity == Activity::evaluation) {
    advice.emplace_back("turning gradients off, as with torch.no_grad(), if no backward pass follows");
  }
  switch (culprit) {
    case Culprit::concatenation:
      // A pass makes such a series too, of its outputs, when batches are sorted by length.
      advice.emplace_back(is_in_pass(notes)
                              ? kSmallerBatchIfItHelps
                              : "keeping the pieces in a list and joining them once, if it is a concatenation");
      advice.emplace_back("dropping the old block before the new one is made, if nothing is copied from it");
      break;
    case Culprit::weights:
      advice.emplace_back("weights of fewer bits, or spreading the model over several devices");
      break;
    case Culprit::model_state:
      if (notes.activity == Activity::optimizer_step &&
          model_state(findings.roles, notes) < percent_of_usable(survey, 100)) {
        advice.emplace_back("an optimizer's step with fewer temporaries, as with fused=True or foreach=False");
      }
      advice.emplace_back("an optimizer with less state, training fewer weights, or sharding them as FSDP does");
      if (notes.state_to_come != 0 && is_in_pass(notes)) {
        advice.emplace_back("requires_grad=False on any weights that get no gradient, which would show the next cause");
      }
      break;
    case Culprit::activations: advice.emplace_back("a smaller batch or activation checkpointing"); break;
    case Culprit::many_passes:
      advice.emplace_back("a backward pass after each forward pass, and .item() or .detach() on what is carried over");
      advice.emplace_back("activation checkpointing, if a single pass reuses its weights");
      break;
    default: advise_on_unknown_blocks(notes, findings, advice);
  }
  return advice;
}

// Overflow lets any job finish that needs all its blocks, but is quick only if the optimizer's state can make way.
void advise_on_overflow(const Survey& survey, const FrameworkNotes& notes, const MemoryRoles& roles,
                        Diagnosis& diagnosis) {
  std::vector<std::string>& advice = diagnosis.advice;
  if (is_refusal(survey, Cause::host)) {
    advice.emplace(advice.begin(), "freeing host memory, or a higher memory limit for the job's container");
    if (diagnosis.culprit == Culprit::live) diagnosis.culprit = Culprit::none;  // The headline has named the host.
    return;
  }
  const Culprit culprit = diagnosis.culprit;
  const bool needs_all = culprit == Culprit::weights || culprit == Culprit::model_state ||
                         culprit == Culprit::activations || culprit == Culprit::live;
  const bool can_overflow =
      survey.has_host_pages && survey.strategy == Strategy::planned && survey.figures.pool == PoolId::none;
  if (survey.figures.request == 0 || !needs_all || !can_overflow) return;
  if (survey.memory_scaling > 1) {
    advice.emplace_back("a higher FLAGS_warmalloc_memory_scaling");
    return;
  }
  const std::size_t usable = std::max<std::size_t>(percent_of_usable(survey, 100), 1);
  const std::string flag =
      "FLAGS_warmalloc_memory_scaling=" + std::to_string(std::max<std::size_t>(diagnosis.needed / usable + 1, 2));
  // Of the state to come, as much as the weights may be gradients. No state moves beside a graph.
  const std::size_t state = roles.optimizer_state + excess(notes.state_to_come, excess(roles.weights, roles.gradients));
  const std::size_t lacking = std::max(excess(diagnosis.needed, usable), percent_of_usable(survey, kNotablePercent));
  if (state >= lacking && !survey.has_graphs) {
    advice.insert(advice.begin() + (advice.empty() ? 0 : 1),
                  flag + ", which lets the job overflow to the host, the state of PyTorch's own optimizers first");
  } else if (culprit != Culprit::activations) {
    advice.push_back(flag + ", to finish with the excess on the host: slowly, but it tells what card the job needs");
  }
}

}  // namespace

Diagnosis diagnose(const Survey& survey, const FrameworkNotes& notes, const Explanation& findings) {
  const std::vector<Suspect> suspects = find_suspects(survey, findings);
  Diagnosis diagnosis{find_culprit(survey, suspects), least_needed(survey, notes, findings), {}};
  std::vector<std::string>& advice = diagnosis.advice;
  if (diagnosis.culprit == Culprit::addresses) {
    advice.emplace_back("a higher `ulimit -v`, or FLAGS_warmalloc_strategy=auto_growth, which needs fewer addresses");
    return diagnosis;
  }
  if (diagnosis.culprit == Culprit::request) {
    advice.emplace_back("checking the shapes behind the request");
    if (is_in_pass(notes)) advice.emplace_back(kSmallerBatchIfItHelps);
  } else {
    if (diagnosis.culprit == Culprit::live) {
      diagnosis.culprit = blame_live_blocks(survey, notes, findings.roles);
      advice = advise_on_live_blocks(survey, notes, findings, diagnosis.culprit);
    }
    for (const Suspect& suspect : suspects) {
      const char* idea = remedy(survey, suspect.culprit);
      if (std::ranges::find(advice, idea) == advice.end()) advice.emplace_back(idea);
    }
  }
  if (survey.figures.request > survey.figures.device_total && survey.memory_scaling <= 1) return diagnosis;
  if (is_refusal(survey, Cause::limit)) {
    advice.emplace_back(
        "a higher limit (FLAGS_gpu_memory_limit_mb, CUDA_DEVICE_MEMORY_LIMIT, set_limit or PyTorch's memory fraction)");
  }
  if (is_refusal(survey, Cause::headroom)) advice.emplace_back("a smaller FLAGS_warmalloc_headroom");
  advise_on_overflow(survey, notes, findings.roles, diagnosis);
  return diagnosis;
}

}  // namespace warmalloc::internal
