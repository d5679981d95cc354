#include "features/sleep/work.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_format.h"
#include "support/format.h"
#include "warmalloc/errors.h"

namespace warmalloc::internal {

// All the host's memory is taken before the first copy, so that a shortage shows at once.
void Saving::run() noexcept {
  const auto attempt = [&](const char* action, const auto& call) {
    if (!status_.ok()) return;
    action_ = action;
    status_ = call();
  };
  for (const auto& entry : backups_) attempt("get pinned host memory", [&] { return entry.second->allocate(); });
  attempt("wait for its streams before a sleep", [&] { return driver_.synchronize(); });
  for (const auto& entry : backups_) attempt("copy its memory to the host", [&] { return entry.second->save(); });
}

Answer Saving::settle() {
  if (status_.code != DeviceStatus::Code::out_of_memory) {
    driver_.require(status_, action_);
    return {};
  }
  OutOfMemory::Details details{
      .device = driver_.info().ordinal, .cause = OutOfMemory::Cause::host, .device_total = driver_.info().total_memory};
  for (const auto& [name, backup] : backups_) details.request += backup->size();
  throw OutOfMemory(details, absl::StrFormat("warmalloc: device %d cannot sleep: the host lacks %s of pinned memory "
                                             "for the contents. Nothing has changed. Try freeing host memory; or "
                                             "tagging what need not be kept with keep_contents=False.",
                                             details.device, format_bytes(details.request)));
}

Unmapping::Unmapping(Memory& memory, std::vector<Range> places, std::string& failure)
    : memory_(memory), transaction_(memory), places_(std::move(places)), failure_(failure) {
  for (const Range place : places_) transaction_.vacate(place);
  transaction_.release_vacated();
}

Answer Unmapping::settle() {
  transaction_.settle();
  for (const Range place : places_) memory_.pages.fill_with_sleep(place);
  failure_ = transaction_.succeeded() ? std::string() : std::string("a graph is being captured");
  try {
    transaction_.outcome();
  } catch (const Error& error) {
    failure_ = error.what();
  }
  return {};
}

Waking::Waking(Memory& memory, RangesByTag runs, const Backups& backups, Result result)
    : memory_(memory), transaction_(memory), runs_by_tag_(std::move(runs)), backups_(backups), result_(result) {
  for (const auto& [name, ranges] : runs_by_tag_) {
    for (const Range run : ranges) std::ranges::copy(memory_.pages.places_in(run), std::back_inserter(places_));
  }
  transaction_.back(places_, Tier::device);
  // Or a block that is freed meanwhile could take its addresses away.
  for (const Range place : places_) memory_.pages.apply(place, ExtentEvent::claimed);
}

void Waking::run() noexcept {
  transaction_.run();
  if (!transaction_.succeeded()) return;
  for (const auto& [name, runs] : runs_by_tag_) {
    for (auto [backup, end] = backups_.equal_range(name); backup != end && copied_.ok(); ++backup) {
      copied_ = backup->second->restore(runs);
    }
  }
}

Answer Waking::settle() {
  PageTable& pages = memory_.pages;
  for (const Range place : places_) pages.erase(place);
  transaction_.settle();
  for (const Range former : places_) {
    for (const Range place : pages.places_in(former)) {
      // Every new extent stays claimed until the wake is committed. That includes one that a rollback has failed to
      // unmap: blocks lie there, so it cannot be given up for lost, and Sleep::take_back_unconfirmed unmaps it later.
      pages.at(place).state = ExtentState::unmapping;
      result_.mapped.push_back(place);
    }
    pages.fill_with_sleep(former);
  }
  result_.is_complete = transaction_.succeeded() && copied_.ok();
  memory_.driver.require(copied_, "copy its memory back from the host");
  return {.refusal = transaction_.outcome()};
}

}  // namespace warmalloc::internal
