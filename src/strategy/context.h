// What one allocator's arenas share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/container/btree_map.h"
#include "memory/memory.h"
#include "placement/block.h"
#include "planning/extent_rations.h"
#include "planning/job.h"
#include "planning/move_budget.h"
#include "planning/tuning.h"
#include "strategy/observers.h"
#include "streams/pending_blocks.h"
#include "streams/streams.h"
#include "support/log.h"
#include "warmalloc/options.h"

namespace warmalloc::internal {

// Reserved addresses. Their unmapped parts go back to the heap that reserved them, though any stream's blocks may lie
// there.
struct AddressRange {
  Range range;
  Heap* home = nullptr;
  Block* anchor = nullptr;  // An empty block at the start, so that every other block has one below it.
  // From the start to the furthest that any block has lain, and that best fit has placed one without detours.
  std::size_t cells_touched = 0;
  std::size_t cells_of_best_fit = 0;
  std::size_t cells_cached = 0;  // As `cells_touched`, less the cells that emptying the cache has taken off the top.
  bool has_departed = false;     // Plans, or huge blocks that were shifted up, have put blocks off their best fit.
};

// What side streams have shown by coming back for the memory that they had lost: always after a long pause, or not.
enum class Turns : std::uint8_t { unknown, taken, overlapping };

class MappedArena;

struct Context {
  Context(Device& device, Options settings);

  bool in_warmup() const { return job == JobState::learning || job == JobState::held; }
  bool frozen() const { return memory.driver.frozen(); }
  // Whether the stream's idle memory must stay mapped where it is, and with that stream, until empty_cache or a
  // shortage. A graph may still write a block that has been freed: PyTorch frees a capture stream's cuBLAS workspace
  // when it deletes one graph, though the others use it too. Which streams a graph has run on is not known, so this
  // holds for all but the default stream, which cannot be captured.
  bool keeps_idle_memory(const Timeline& timeline) const {
    return captured_pools > 0 && &timeline != streams.default_stream().get();
  }

  // The size of new extents in a job whose live memory peaks at `peak`.
  std::size_t extent_size_at(std::size_t peak) const {
    return extent_size(memory.pages.cell_size(), memory.page_size(), excess(memory.quota.capacity(), peak));
  }

  // Ends the optional moves for good if a library has been loaded that would not notice them. Call it before deciding
  // on any.
  void look_for_registration_cache();

  // Returns to their arenas the pending blocks that their streams have finished with.
  void collect_pending() noexcept;
  // Ends a block's time as a pending one early, since its next user has been made to wait for all its uses.
  void take_pending(Block* block);

  // Tells the observers of a block, on `stream` or else on its own.
  void announce(MemoryEvent::Kind kind, const Block& block, const Timeline* stream = nullptr) const noexcept {
    if (observers.any()) announce_slow(kind, block, stream);
  }
  void announce_slow(MemoryEvent::Kind kind, const Block& block, const Timeline* stream) const noexcept;
  // An event for mapped memory, with the stream and the pool that its addresses were reserved for.
  MemoryEvent describe_memory(MemoryEvent::Kind kind, Range place) const;

  // Keep the result while the cache is emptied, by the user's call or by a sleep. The job will probably need the memory
  // again. No block needs a tail past its last cell meanwhile, and afterwards each range reaches as far as what stayed.
  [[nodiscard]] auto emptying_cache() {
    rations.note_cache_emptied();
    for (auto& [end, range] : ranges_by_end) range.cells_cached = 0;
    return absl::Cleanup([this] { recount_cached_cells(); });
  }
  void recount_cached_cells();

  void apply(JobEvent event) {
    job = transition(job, event);
    allocated.set_warmup(in_warmup());
    memory.quota.reserved().set_warmup(in_warmup());
  }

  const AddressRange* range_at(Address address) const {
    const auto found = ranges_by_end.upper_bound(address);
    return found != ranges_by_end.end() && found->second.range.begin <= address ? &found->second : nullptr;
  }
  AddressRange* range_at(Address address) { return const_cast<AddressRange*>(std::as_const(*this).range_at(address)); }

  // What a cache hit touches comes first.
  Meter allocated;
  std::uint64_t allocations = 0;
  BlockPool blocks;

  JobState job = JobState::learning;
  std::size_t captured_pools = 0;  // The pools that have been captured into and not released. Pools keeps the count.
  std::uint64_t marked_steps = 0;  // Calls of mark_step.
  const Options options;
  bool page_moves = options.page_moves;  // Until look_for_registration_cache finds one.
  const Tuning tuning = default_tuning;
  const Log log;
  Observers observers;
  Memory memory;
  Streams streams{memory.driver};
  PendingBlocks pending{streams};
  absl::btree_map<Address, AddressRange> ranges_by_end;

  // For mapped arenas.
  MoveBudget move_budget{tuning};
  ExtentRations rations{tuning};
  std::vector<MappedArena*> donors;  // Those whose idle memory others may have.
  std::size_t next_donor = 0;
  bool streams_share = false;  // Memory is short, so streams may wait for each other.
  Turns turns = Turns::unknown;
  std::size_t step = 0;          // About how many requests of all kinds the job makes in a step, as of the latest miss.
  std::size_t emptied_from = 0;  // The most that has been reserved at an empty_cache after warmup.
};

}  // namespace warmalloc::internal
