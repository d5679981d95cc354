// What an allocator tells about itself. Sizes are in bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "warmalloc/export.h"
#include "warmalloc/types.h"

namespace warmalloc {

enum class Phase {
  warmup,
  steady,   // Warmup is over, and there is no plan.
  planned,  // Warmup is over, and at least one stream has a plan.
};

WARMALLOC_API const char* to_string(Phase phase) noexcept;

struct Stats {
  Strategy strategy = Strategy::planned;  // The one in use, which differs from the option after a fallback.
  Phase phase = Phase::warmup;

  std::size_t requested = 0;  // Live blocks, as asked for.
  std::size_t allocated = 0;  // Live blocks, rounded up to the alignment.
  std::size_t pending = 0;    // Freed blocks that still wait for a stream passed to record_stream.
  std::size_t reserved = 0;   // Device memory held from the driver.
  std::size_t on_host = 0;    // Host memory that stands in for device memory. Not part of `reserved`.

  // Peaks since the start, or since reset_peak_stats.
  std::size_t max_requested = 0;
  std::size_t max_allocated = 0;
  std::size_t max_reserved = 0;
  std::size_t max_on_host = 0;
  std::size_t max_allocated_in_warmup = 0;
  std::size_t max_allocated_after_warmup = 0;
  std::size_t max_reserved_in_warmup = 0;
  std::size_t max_reserved_after_warmup = 0;

  std::size_t limit = 0;          // The quota in force; 0 if there is none.
  std::size_t reserve_floor = 0;  // What reserve() keeps claimed.
  std::size_t address_space = 0;  // Virtual addresses held.

  std::uint64_t allocations = 0;
  std::uint64_t frees = 0;
  std::uint64_t driver_calls = 0;  // Calls that take, map or return memory or addresses.
  std::uint64_t waits = 0;         // Times that the host waited for a stream.
  std::uint64_t out_of_memory_errors = 0;

  // The rest is for `planned`, which plans requests of 1 MiB and more.
  std::uint64_t large_requests = 0;
  std::uint64_t planned_requests = 0;
  double plan_share = 0;  // Of the large requests since the current plans were made, the share served from them.
  std::uint64_t pages_moved = 0;
  std::uint64_t plans_made = 0;
  std::string no_plan_reason;  // Empty while the busiest stream has a plan.

  // What the allocator has cost.
  std::uint64_t handles = 0;               // Physical handles and chunks held now.
  std::uint64_t handles_mapped = 0;        // Times that a handle was mapped or a chunk taken.
  std::uint64_t stream_waits = 0;          // Times that one stream was made to wait for another, on the device.
  std::uint64_t recoveries = 0;            // Requests that the driver or the limit refused at first.
  double driver_seconds = 0;               // In the calls that `driver_calls` counts.
  bool driver_time_is_priced = false;      // By warmalloc/prices.h, on a simulated device. Otherwise it is measured.
  std::uint64_t settled_driver_calls = 0;  // Of `driver_calls`, those made once the job had settled.
  std::string driver_call_reason;          // Why the latest of those was made. Empty if there are none.
};

// A tenant's own view of the device.
struct MemoryInfo {
  std::size_t total = 0;    // The quota, or else the card.
  std::size_t used = 0;     // What this allocator has reserved.
  std::size_t free = 0;     // What it could still reserve, given the quota, the headroom and the neighbours.
  std::size_t outside = 0;  // In use on the card by others: contexts, libraries, other processes.
  std::size_t device_total = 0;
};

enum class BlockState { allocated, pending, free };

struct BlockInfo {
  std::uintptr_t address = 0;
  std::size_t size = 0;
  std::size_t requested = 0;  // 0 if free.
  BlockState state = BlockState::free;
};

// A run of addresses with memory behind it. Its blocks tile it in ascending order.
struct ChunkInfo {
  std::uintptr_t address = 0;
  std::size_t size = 0;
  Stream stream = nullptr;
  PoolId pool = PoolId::none;
  std::vector<BlockInfo> blocks;
};

// One block of a plan. Time counts the plan's requests: the block is born at request `birth` and is
// free again before request `birth + lifetime`, which may lie in the next round.
struct PlanSlot {
  std::size_t offset = 0;
  std::size_t size = 0;
  std::size_t birth = 0;
  std::size_t lifetime = 0;
};

struct PlanInfo {
  Stream stream = nullptr;
  std::uintptr_t address = 0;  // What offsets count from.
  std::size_t size = 0;
  std::size_t requests = 0;  // In one round.
  std::vector<PlanSlot> slots;
};

}  // namespace warmalloc
