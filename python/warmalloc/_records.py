"""What an allocator tells about itself, as in warmalloc/stats.h. Sizes are in bytes."""

from dataclasses import dataclass
from typing import Literal

Strategy = Literal["planned", "auto_growth", "auto_growth_v2", "cuda_malloc_async"]


@dataclass(frozen=True)
class Stats:
    """One device's statistics. Peaks count from the start, or from `reset_peak_stats`."""

    strategy: Strategy  # The one in use, which differs from the option after a fallback.
    phase: Literal["warmup", "steady", "planned"]

    requested: int  # Live blocks, as asked for.
    allocated: int  # Live blocks, rounded up to the alignment.
    pending: int  # Freed blocks that still wait for a stream passed to record_stream.
    reserved: int  # Device memory held from the driver.
    on_host: int  # Host memory that stands in for device memory. Not part of `reserved`.

    max_requested: int
    max_allocated: int
    max_reserved: int
    max_on_host: int
    max_allocated_in_warmup: int
    max_allocated_after_warmup: int
    max_reserved_in_warmup: int
    max_reserved_after_warmup: int

    limit: int  # The quota in force; 0 if there is none.
    reserve_floor: int  # What reserve() keeps claimed.
    address_space: int

    allocations: int
    frees: int
    driver_calls: int
    waits: int
    out_of_memory_errors: int

    large_requests: int
    planned_requests: int
    plan_share: float  # Of the large requests since the current plans were made, the share served from them.
    pages_moved: int
    plans_made: int
    no_plan_reason: str  # Empty while there is a plan.


@dataclass(frozen=True)
class MemoryInfo:
    """A tenant's own view of the device."""

    total: int  # The quota, or else the card.
    used: int  # What this allocator has reserved.
    free: int  # What it could still reserve, given the quota, the headroom and the neighbours.
    outside: int  # In use on the card by others: contexts, libraries, other processes.
    device_total: int


@dataclass(frozen=True)
class BlockInfo:
    address: int
    size: int
    requested: int  # 0 if free.
    state: Literal["allocated", "pending", "free"]


@dataclass(frozen=True)
class ChunkInfo:
    """A run of addresses with memory behind it. Its blocks tile it in ascending order."""

    address: int
    size: int
    stream: int
    pool: int  # 0 unless the chunk belongs to a private pool.
    blocks: tuple[BlockInfo, ...]


@dataclass(frozen=True)
class OptionValue:
    member: str  # The keyword that Allocator takes.
    flag: str
    value: str  # As the flag would spell it.
    source: str  # The variable that decided it, "default", or "program".
    accepts: str
    description: str
