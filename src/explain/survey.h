// A copy of all that an explanation needs to know of an allocator. The rest of this folder is pure functions of it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "support/units.h"
#include "warmalloc/errors.h"
#include "warmalloc/explanation.h"
#include "warmalloc/stats.h"

namespace warmalloc::internal {

// The latest large requests, oldest first.
struct RequestLog {
  struct Request {
    std::size_t size = 0;
    std::size_t live_before = 0;  // The bytes of the large blocks that were live when it was made.
    Address survivor = 0;         // Its block, if that is still live.
  };

  // The most that was live during the requests from `first` until just before `end`.
  std::size_t peak(std::size_t first, std::size_t end) const {
    std::size_t most = 0;
    for (; first < end; ++first) most = std::max(most, requests[first].live_before + requests[first].size);
    return most;
  }

  std::vector<Request> requests = {};
  std::size_t live_now = 0;
  std::vector<std::size_t> marks = {};  // The first request after each marked step, in ascending order.
};

struct LiveBlock {
  Address address = 0;
  std::size_t size = 0;
  Role role = Role::other;
};

// Activations of this many forward passes pile up. Fewer are usual, as in a GAN or a contrastive loss.
inline constexpr std::size_t kManyPasses = 4;

struct Survey {
  OutOfMemory::Details figures;  // `request` is 0 unless one was refused.
  std::size_t on_host = 0;
  std::size_t asleep = 0;
  std::size_t open_elsewhere = 0;  // The pending blocks that another process has open.
  std::size_t headroom = 0;
  Strategy strategy = Strategy::planned;
  double memory_scaling = 1;
  bool has_host_pages = false;
  bool page_moves = true;
  bool capture_open = false;
  bool has_graphs = false;
  bool is_debugging = false;

  std::vector<ChunkInfo> chunks;
  // The ascending addresses at which physical handles begin or end. The driver takes back only
  // whole handles.
  std::vector<Address> seams;
  RequestLog log;

  bool pending_is_mostly_open() const { return open_elsewhere > figures.pending / 2; }
};

}  // namespace warmalloc::internal
