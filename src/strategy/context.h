// What one allocator's arenas share.
#pragma once

#include <cstdint>
#include <utility>

#include "absl/container/btree_map.h"
#include "memory/memory.h"
#include "placement/block.h"
#include "planning/job.h"
#include "planning/tuning.h"
#include "streams/pending_blocks.h"
#include "streams/streams.h"
#include "support/log.h"
#include "warmalloc/options.h"

namespace warmalloc::internal {

// Reserved addresses. Their holes belong to the heap that reserved them, though any stream's blocks may lie there.
struct AddressRange {
  Range range;
  Heap* home = nullptr;
  Block* anchor = nullptr;  // An empty block at the start, so that every other block has one below it.
};

struct Context {
  Context(Device& device, Options settings)
      : options(std::move(settings)), log(options.log_level), memory(device, options, log) {}

  bool in_warmup() const { return is_warmup(job); }
  bool frozen() const { return memory.driver.frozen(); }

  void apply(JobEvent event) {
    job = transition(job, event);
    allocated.set_warmup(in_warmup());
    memory.quota.reserved().set_warmup(in_warmup());
  }

  const AddressRange* range_at(Address address) const {
    const auto found = ranges_by_end.upper_bound(address);
    return found != ranges_by_end.end() && found->second.range.begin <= address ? &found->second : nullptr;
  }

  // What a cache hit touches comes first.
  Meter allocated;
  std::uint64_t allocations = 0;
  BlockPool blocks;

  JobState job = JobState::learning;
  const Options options;
  const Tuning tuning = default_tuning;
  const Log log;
  Memory memory;
  Streams streams{memory.driver};
  PendingBlocks pending{streams};
  absl::btree_map<Address, AddressRange> ranges_by_end;
};

}  // namespace warmalloc::internal
