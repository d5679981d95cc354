// Streams that each have work of their own, as the threads of a server do.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

namespace warmalloc::internal {

class PlannedArena;

// Peers peak at different times, and so lend each other the parts of their free blocks that they have finished with.
// Where one stream leads, as in training, the others follow its step, and whatever one lent it would soon want back.
//
// Those parts are blocks of their own for as long as this lives, which is within one hold of the lock.
class Peers {
 public:
  Peers() = default;
  ~Peers();
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;

  // For a large request of `taker` that would have to grow.
  void open(PlannedArena& taker, std::span<PlannedArena* const> donors);

  bool any() const { return !lenders_.empty(); }
  // Nothing if the stream is no peer.
  std::optional<std::size_t> finished_bytes(const PlannedArena& arena) const;

 private:
  struct Lender {
    PlannedArena* arena = nullptr;
    std::size_t finished_bytes = 0;
  };

  std::vector<Lender> lenders_;
};

}  // namespace warmalloc::internal
