"""What an allocator tells about itself, as in warmalloc/stats.h. Sizes are in bytes."""

from dataclasses import dataclass
from typing import Literal

from warmalloc._stats import Stats as Stats
from warmalloc._stats import Strategy as Strategy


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


@dataclass(frozen=True)
class Unreleased:
    """Memory that was told to sleep, and is still on the device."""

    device: int
    cause: Literal["shared", "chunk_pool", "strategy", "driver"]
    size: int
    reason: str  # The cause in words.


@dataclass(frozen=True)
class SleepReport:
    released: int  # Device memory that went back to the driver.
    saved: int  # Contents that went to pinned host memory.
    unreleased: tuple[Unreleased, ...]
