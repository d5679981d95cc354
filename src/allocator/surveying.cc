#include "allocator/surveying.h"

#include <algorithm>

#include "allocator/report.h"
#include "strategy/planned/track.h"

namespace warmalloc::internal {
namespace {

RequestLog copy_log(const Track& track, const LiveTable& live) {
  const History& history = track.history();
  RequestLog log{.requests = {}, .live_now = history.live()};
  log.requests.reserve(history.size());
  for (Serial serial = history.begin(); serial < history.end(); serial = serial + 1) {
    log.requests.push_back({history[serial].size, history[serial].live_before});
  }
  live.for_each([&](const Block* block) {
    if (block->track != &track || block->serial < history.begin() || block->serial >= history.end()) return;
    // The record of a block that is in no history may still name the request of an earlier use.
    const Request& request = history[block->serial];
    if (request.lifetime == 0 && request.size == block->size) {
      log.requests[block->serial - history.begin()].survivor = block->address;
    }
  });
  return log;
}

}  // namespace

Survey survey_figures(Lock& lock, Context& context, const Arenas& arenas, const OutOfMemory::Details& refusal) {
  Driver& driver = context.memory.driver;
  const Quota& quota = context.memory.quota;
  Survey survey;
  OutOfMemory::Details& figures = survey.figures = refusal;
  if (!unlocked(lock, [&] { return driver.call(&Device::available_memory, figures.device_free); }).ok()) {
    figures.device_free = 0;
  }
  figures.device = driver.info().ordinal;
  figures.allocated = context.allocated.current();
  figures.reserved = quota.reserved().current();
  figures.pending = context.pending.bytes();
  figures.limit = quota.limit();
  figures.device_total = driver.info().total_memory;
  figures.largest_free_block = 0;
  for (const auto& arena : arenas.all()) {
    figures.largest_free_block = std::max(figures.largest_free_block, arena->largest_free());
  }
  survey.on_host = quota.on_host().current();
  survey.asleep = context.memory.pages.asleep_bytes();
  survey.headroom = context.options.headroom;
  survey.strategy = arenas.policy().strategy();
  survey.page_moves = context.options.page_moves;
  survey.capture_open = context.frozen();
  return survey;
}

void survey_blocks(Survey& survey, const Context& context, const Arenas& arenas, const LiveTable& live) {
  survey.chunks = list_chunks(arenas);
  survey.open_elsewhere = context.pending.kept_bytes();
  context.memory.pages.for_each_in(kAllAddresses, [&](Range place, const Extent& /*extent*/) {
    if (survey.seams.empty() || survey.seams.back() != place.begin) survey.seams.push_back(place.begin);
    survey.seams.push_back(place.end);
    return true;
  });
  if (const Track* track = arenas.policy().busiest_track()) survey.log = copy_log(*track, live);
}

}  // namespace warmalloc::internal
