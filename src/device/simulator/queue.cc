#include "device/simulator/queue.h"

#include <algorithm>
#include <iterator>

namespace warmalloc::internal::simulator {

void Touches::add(Range range, std::uint64_t time, std::uint64_t finished) {
  if (range.bytes == 0) return;
  if (spans_.size() > sweep_at_) {
    std::erase_if(spans_, [&](const auto& entry) { return entry.second.time <= finished; });
    sweep_at_ = 2 * spans_.size();
  }
  auto next = spans_.upper_bound(range.begin);
  if (next != spans_.end() && next->second.begin < range.begin) spans_.emplace_hint(next, range.begin, next->second);
  while (next != spans_.end() && next->first <= range.end()) next = spans_.erase(next);
  if (next != spans_.end()) next->second.begin = std::max(next->second.begin, range.end());
  spans_.emplace_hint(next, range.end(), Span{range.begin, time});
}

bool Touches::any_after(Range range, std::uint64_t time) const {
  if (range.bytes == 0) return false;
  for (auto span = spans_.upper_bound(range.begin); span != spans_.end() && span->second.begin < range.end(); ++span) {
    if (span->second.time > time) return true;
  }
  return false;
}

const std::vector<Mark>& Queue::after(std::uint64_t time) const {
  static const std::vector<Mark> nothing;
  const auto later = std::ranges::upper_bound(waits, time, {}, &Wait::time);
  return later == waits.begin() ? nothing : std::prev(later)->after;
}

std::uint64_t Queue::follows_until(const Queue& other) const {
  if (&other == this) return end;
  for (const Mark& mark : after(end)) {
    if (mark.queue.get() == &other) return mark.time;
  }
  return 0;
}

void Queue::add_wait(std::uint64_t time, const Mark& awaited) {
  std::vector<Mark> merged;
  const auto merge = [&](const Mark& mark) {
    if (has_passed(mark) || mark.queue.get() == this) return;
    const auto known = std::ranges::find(merged, mark.queue, &Mark::queue);
    if (known == merged.end()) return merged.push_back(mark);
    known->time = std::max(known->time, mark.time);
  };
  std::ranges::for_each(after(time), merge);
  std::ranges::for_each(awaited.queue->after(awaited.time), merge);
  merge(awaited);
  waits.push_back({time, std::move(merged)});
}

void Queue::finish_until(std::uint64_t time) {
  finished = std::clamp(time, finished, end);
  while (!waits.empty() && waits.front().time <= finished) waits.pop_front();
  if (finished == end) touches.clear();
}

}  // namespace warmalloc::internal::simulator
