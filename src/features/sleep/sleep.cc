#include "features/sleep/sleep.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "features/sleep/survey.h"
#include "strategy/mapped/heap.h"
#include "support/format.h"

namespace warmalloc::internal {
namespace {

// If a stream takes longer to finish with a freed block, its memory wakes as idle memory.
constexpr std::chrono::seconds kPatience(2);

// Sleeping addresses have no handle, so those of a free block can be let go to the page.
void cut_at_free_blocks(Context& context, const std::vector<const AddressRange*>& ranges) {
  for (const AddressRange* range : ranges) {
    for (Block* block = range->anchor->above; block != nullptr; block = block->above) {
      const Range pages = context.memory.pages.pages_within(block->range());
      if (!is_free(block) || pages.empty()) continue;
      for (const Address edge : {pages.begin, pages.begin + context.memory.page_size(), pages.end})
        context.memory.pages.cut_sleep_at(edge);
      block->heap->note_changed(block);
    }
  }
}

}  // namespace

// The phases

SleepReport Sleep::change(const std::vector<Sleep*>& sleeps, const Change& change,
                          const std::vector<std::string>& other_tags) {
  for (const std::string& tag : change.tags) {
    if (tag != kAllTags) require_known(sleeps, tag, other_tags);
  }
  std::vector<std::unique_lock<std::mutex>> turns;
  for (Sleep* sleep : sleeps) {
    sleep->core_.require_device();  // A forked child may have inherited the mutex locked.
    turns.emplace_back(sleep->change_mutex_);
  }

  // Those from `committed` to `begun` are in the middle of the change.
  std::size_t begun = 0;
  std::size_t committed = 0;
  const absl::Cleanup cancel_rest = [&] {
    while (committed < begun) sleeps[committed++]->cancel();
  };
  while (begun < sleeps.size()) sleeps[begun++]->prepare(change);
  SleepReport report;
  while (committed < begun) sleeps[committed++]->commit(report);
  return report;
}

// A misspelt tag would leave memory where the caller thinks that it has gone, or the other way round.
void Sleep::require_known(const std::vector<Sleep*>& sleeps, const std::string& tag, std::vector<std::string> known) {
  for (Sleep* sleep : sleeps) {
    const Locked locked(sleep->core_.lock());
    const Tags& tags = sleep->core_.state().tags;
    if (tags.knows(tag)) return;
    known.insert(known.end(), tags.names().begin(), tags.names().end());
  }
  const absl::btree_set<std::string> names(known.begin(), known.end());
  if (names.contains(tag)) return;
  throw Error(ErrorCode::invalid_argument,
              absl::StrFormat(R"(there is no tag "%s"; the tags are "%s")", tag, absl::StrJoin(names, R"(", ")")));
}

void Sleep::prepare(const Change& change) {
  choose(change);
  if (chosen_.empty()) return;
  for (Attempt attempt;;) {
    Refusal refusal;
    {
      const Core::Update update(core_);
      require_no_capture();
      take_back_unconfirmed();
      if (direction_ == Direction::sleep) return save(change.host_memory);
      refusal = restore();
    }
    if (!refusal) return;
    ask_for_room(*refusal, attempt);
  }
}

// From the end of this on, the tags that are to sleep refuse requests.
void Sleep::choose(const Change& change) {
  const Core::Update update(core_);
  Tags& tags = core_.state().tags;
  direction_ = change.direction;
  newly_asleep_.clear();
  chosen_ = tags.find(change.tags);
  if (direction_ == Direction::wake) {
    // Nothing can be computed without untagged memory, so it wakes with the first tag.
    if (!change.tags.empty()) chosen_.insert(TagName::untagged);
    absl::erase_if(chosen_, [&](TagName name) { return !tags.is_asleep(name); });
  } else {
    newly_asleep_ = chosen_;
    absl::erase_if(newly_asleep_, [&](TagName name) { return tags.is_asleep(name); });
    tags.set_asleep(newly_asleep_, true);
  }
}

void Sleep::commit(SleepReport& report) {
  if (!chosen_.empty()) direction_ == Direction::sleep ? finish_sleep(report) : finish_wake();
}

void Sleep::cancel() noexcept {
  try {
    new_backups_.clear();
    const Core::Update update(core_);
    if (unmapping_ != nullptr) std::exchange(unmapping_, nullptr)->settle();
    core_.state().tags.set_asleep(newly_asleep_, false);
    take_back_unconfirmed();
  } catch (const std::exception& error) {
    core_.log().write(LogLevel::warning, "some sleeping memory stays reserved: %s", error.what());
  }
}

void Sleep::require_no_capture() const {
  if (!core_.driver().frozen()) return;
  throw Error(ErrorCode::unsupported,
              absl::StrFormat("device %d cannot %s while a graph is being captured; end the capture first",
                              core_.driver().info().ordinal, direction_ == Direction::sleep ? "sleep" : "wake"));
}

// Falling asleep

// Copies the contents to the host, and claims the extents for finish_sleep to release.
void Sleep::save(HostMemory host_memory) {
  CoreState& state = core_.state();
  Memory& memory = state.context.memory;
  state.reclaimer.end_quarantine(core_.lock());
  state.runner.wait_for_others(core_.lock());
  require_no_capture();
  const std::vector<Run> runs = find_runs(state.context, state.arenas, chosen_, ExtentState::mapped);
  for (auto& [name, pieces] : contents_of(runs, state.context, state.arenas, chosen_)) {
    auto backup = std::make_unique<Backup>(memory.driver, std::move(pieces), host_memory);
    if (const auto spare = spare_backups_.find(name); spare != spare_backups_.end()) {
      backup->take_memory_of(*spare->second);
    }
    new_backups_.emplace(name, std::move(backup));
  }
  std::vector<Range> places;
  for (const Run& run : runs) std::ranges::copy(memory.pages.places_in(run.range), std::back_inserter(places));
  unmapping_ = std::make_unique<Unmapping>(memory, std::move(places), failure_);
  state.runner.perform(core_.lock(), std::make_unique<Saving>(memory.driver, new_backups_));
}

void Sleep::finish_sleep(SleepReport& report) {
  for (const TagName name : chosen_) spare_backups_.erase(name);
  for (auto& [name, backup] : std::exchange(new_backups_, {})) {
    report.saved += backup->size();
    saved_bytes_ += backup->size();
    backups_.emplace(name, std::move(backup));
  }
  std::size_t reserved_before = 0;
  {
    const Core::Update update(core_);
    CoreState& state = core_.state();
    reserved_before = state.context.memory.quota.reserved().current();
    state.reclaimer.suspend_floor();
    const auto emptying =
        chosen_.contains(TagName::untagged) ? std::optional(state.context.emptying_cache()) : std::nullopt;
    state.runner.perform(core_.lock(), std::move(unmapping_));
    announce_sleeping_blocks(state.context, state.arenas, chosen_);
    try {
      release_idle();
    } catch (const Error& error) {
      failure_ = error.what();
    }
  }
  // The end of that update has let the reserve go, so only now can what is left be counted.
  const Locked locked(core_.lock());
  const CoreState& state = core_.state();
  report.released += excess(reserved_before, state.context.memory.quota.reserved().current());
  std::ranges::move(find_unreleased(state.context, state.arenas, chosen_, failure_),
                    std::back_inserter(report.unreleased));
}

// What is idle need not wake again, and plain chunks that are idle can go as well.
void Sleep::release_idle() {
  CoreState& state = core_.state();
  Context& context = state.context;
  const WorkRunner::Busy busy(state.runner);
  std::vector<Arena*> chosen = state.arenas.of_tags(chosen_);
  std::erase_if(chosen, [&](const Arena* it) { return !state.arenas.may_release_from(*it, Occasion::shortage); });
  for (const Ticket& ticket : context.pending.newest_tickets()) context.streams.wait(core_.lock(), ticket, kPatience);
  context.collect_pending();
  for (Arena* arena : chosen) {
    context.streams.wait(core_.lock(), {arena->timeline(), arena->idle_until()}, kPatience);
    arena->return_borrowed();
  }
  cut_at_free_blocks(context, find_ranges(context, state.arenas, chosen_));
  for (Arena* arena : chosen) {
    // An arena can have two kinds of memory, and gives up one at a time.
    for (int round = 0; round < 2 && !context.frozen(); ++round) {
      std::unique_ptr<Work> work = arena->release_idle({.bytes = SIZE_MAX / 2, .unfinished_too = true});
      if (work != nullptr) state.runner.perform(core_.lock(), std::move(work));
    }
  }
}

// Waking

// Maps memory behind the sleeping addresses, and copies the contents back.
Refusal Sleep::restore() {
  CoreState& state = core_.state();
  release_idle();
  for (bool has_trimmed = false;;) {
    require_no_capture();
    RangesByTag runs;
    for (const Run& run : find_runs(state.context, state.arenas, chosen_, ExtentState::asleep)) {
      runs[run.tag.name].push_back(run.range);
    }
    bool is_complete = false;
    auto work = std::make_unique<Waking>(state.context.memory, std::move(runs), backups_,
                                         Waking::Result{unconfirmed_, is_complete});
    const Refusal refusal = state.runner.perform(core_.lock(), std::move(work)).answer.refusal;
    if (is_complete) return {};
    take_back_unconfirmed();
    if (!refusal) continue;
    if (std::exchange(has_trimmed, true)) return refusal;
    // What the tags that are awake have cached may make the difference.
    state.reclaimer.trim(core_.lock(), 0);
  }
}

// Returns if the callback has made room, and otherwise throws OutOfMemory.
void Sleep::ask_for_room(Shortage shortage, Attempt& attempt) {
  std::size_t bytes = 0;
  {
    const Locked locked(core_.lock());
    const CoreState& state = core_.state();
    for (const Run& run : find_runs(state.context, state.arenas, chosen_, ExtentState::asleep)) {
      bytes += run.range.size();
    }
  }
  attempt.shortage = shortage;
  if (core_.ask_callback({.bytes = bytes}, attempt)) return;

  const OutOfMemory::Details details = core_.refuse({.bytes = bytes}, shortage).details();
  std::string obstacle = absl::StrFormat("the device has %s free", format_bytes(details.device_free));
  if (shortage == Shortage::limit) obstacle = absl::StrFormat("the limit is %s", format_bytes(details.limit));
  if (shortage == Shortage::headroom) {
    absl::StrAppendFormat(&obstacle, " and must keep %s", format_bytes(core_.options().headroom));
  }
  throw OutOfMemory(details,
                    absl::StrFormat("warmalloc: out of memory on device %d: waking needs %s beside the %s "
                                    "reserved, and %s. Nothing is lost. Call wake again once there is room.",
                                    details.device, format_bytes(bytes), format_bytes(details.reserved), obstacle));
}

// Throws Error if the driver keeps some mapped. Those stay unconfirmed, and the next change tries again.
void Sleep::take_back_unconfirmed() {
  if (unconfirmed_.empty()) return;
  Memory& memory = core_.state().context.memory;
  for (const Range place : unconfirmed_) memory.pages.apply(place, ExtentEvent::restored);
  core_.state().runner.perform(core_.lock(), std::make_unique<Unmapping>(memory, unconfirmed_, failure_));
  std::erase_if(unconfirmed_, [&](Range place) { return memory.pages.at(place).state == ExtentState::asleep; });
  for (const Range place : unconfirmed_) memory.pages.apply(place, ExtentEvent::claimed);
  if (!unconfirmed_.empty()) throw Error(ErrorCode::device_failure, failure_);
}

void Sleep::finish_wake() {
  {
    const Core::Update update(core_);
    CoreState& state = core_.state();
    for (const Range place : std::exchange(unconfirmed_, {})) {
      state.context.memory.pages.apply(place, ExtentEvent::restored);
    }
    state.tags.set_asleep(chosen_, false);
    if (!state.tags.any_asleep()) state.reclaimer.resume_floor();
    announce_sleeping_blocks(state.context, state.arenas, chosen_);
  }
  for (const TagName name : chosen_) {
    for (auto [entry, end] = backups_.equal_range(name); entry != end; ++entry) {
      saved_bytes_ -= entry->second->size();
      if (entry->second->host_memory() == HostMemory::keep) spare_backups_.emplace(name, std::move(entry->second));
    }
    backups_.erase(name);
  }
}

}  // namespace warmalloc::internal
