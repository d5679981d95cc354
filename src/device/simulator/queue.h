// One simulated stream: what its unfinished work touches, and what that work comes after.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "device/simulator/resources.h"

namespace warmalloc::internal::simulator {

struct Queue;

// A point in a queue. One without a queue has been passed already.
struct Mark {
  std::shared_ptr<Queue> queue;
  std::uint64_t time = 0;
};

// When each address was last touched. Work that touches an address again takes no more room.
class Touches {
 public:
  // `time` is later than any before. Touches up to `finished` may be forgotten.
  void add(Range range, std::uint64_t time, std::uint64_t finished);
  bool any_after(Range range, std::uint64_t time) const;
  void clear() { spans_.clear(); }

 private:
  struct Span {
    Address begin;
    std::uint64_t time;
  };

  std::map<Address, Span> spans_;  // Disjoint, by end.
  std::size_t sweep_at_ = 0;
};

// What a stream handle names. It outlives the handle for as long as something waits on it.
struct Queue {
  // Work from `time` on comes after these marks: one for each other queue, with indirect waits folded in.
  struct Wait {
    std::uint64_t time;
    std::vector<Mark> after;
  };

  // What the work at `time` comes after. Marks that have passed may be left out.
  const std::vector<Mark>& after(std::uint64_t time) const;
  // The time up to which this queue's next work comes after that of `other`.
  std::uint64_t follows_until(const Queue& other) const;
  void add_wait(std::uint64_t time, const Mark& awaited);
  // Does not finish what the queue waited for.
  void finish_until(std::uint64_t time);

  std::uint64_t id = 0;
  std::uint64_t end = 0;       // The time of its last mark.
  std::uint64_t finished = 0;  // The time up to which its work is done. At most `end`.
  bool blocked = false;
  bool capturing = false;
  Touches touches;
  std::deque<Wait> waits;  // The unfinished ones.
};

inline bool has_passed(const Mark& mark) { return !mark.queue || mark.time <= mark.queue->finished; }

}  // namespace warmalloc::internal::simulator
