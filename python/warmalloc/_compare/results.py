"""What a comparison found, in the form that the table and the page share."""

from dataclasses import dataclass, field
from typing import Any

from warmalloc._compare.snapshot import History
from warmalloc._console import format_size

UNKNOWN = "-"

# One object of `warmalloc-replay --json`.
Replayed = dict[str, Any]


@dataclass
class Result:
    name: str
    max_allocated: int
    reserved_in_warmup: int
    reserved_after_warmup: int | None
    events: int
    warmup_end: int | None
    # Event, live bytes and reserved bytes: the peaks since the previous point.
    timeline: list[tuple[int, int, int]] = field(default_factory=list)
    calls_per_step: float | None = None
    calls_after_warmup: int | None = None
    min_capacity: int | None = None
    completed: bool = True

    @property
    def max_reserved(self) -> int:
        return max(self.reserved_in_warmup, self.reserved_after_warmup or 0)


def of_strategy(replayed: Replayed) -> Result:
    return Result(
        name=replayed["strategy"],
        max_allocated=replayed["max_allocated"],
        reserved_in_warmup=replayed["max_reserved_in_warmup"],
        reserved_after_warmup=None if replayed["warmup_end"] is None else replayed["max_reserved_after_warmup"],
        events=replayed["events"],
        warmup_end=replayed["warmup_end"],
        timeline=[tuple(point) for point in replayed.get("timeline", [])],
        calls_per_step=replayed["driver_calls_per_step"],
        calls_after_warmup=replayed["driver_calls_after_warmup"],
        min_capacity=replayed.get("min_capacity"),
        completed=replayed["completed"],
    )


def of_pytorch(history: History, replays: list[Replayed]) -> Result:
    """PyTorch has no warmup. Its peaks are split where the replays' warmup ends, to be read beside theirs."""
    longest = of_strategy(max(replays, key=lambda replayed: replayed["events"]))
    levels = history.reserved
    live = peak_live = 0
    sizes: dict[int, int] = {}
    for address, block in history.events:
        if block is None:
            live -= sizes.pop(address)
        else:
            sizes[address] = block.size
            live += block.size
            peak_live = max(peak_live, live)

    def peaks(ends: list[int]) -> list[int]:
        """The highest level up to each end, from the one before."""
        found, index = [], 0
        for end in ends:
            found.append(levels[index][1])
            while index + 1 < len(levels) and levels[index + 1][0] < end:
                index += 1
                found[-1] = max(found[-1], levels[index][1])
        return found

    never = len(history.events) + 1
    in_warmup, afterwards = peaks([never if longest.warmup_end is None else longest.warmup_end, never])
    drawn = peaks([event for event, _, _ in longest.timeline])
    return Result(
        name="PyTorch, as recorded",
        max_allocated=peak_live,
        reserved_in_warmup=in_warmup,
        reserved_after_warmup=None if longest.warmup_end is None else afterwards,
        events=longest.events,
        warmup_end=longest.warmup_end,
        timeline=[(event, bytes_, level) for (event, bytes_, _), level in zip(longest.timeline, drawn, strict=True)],
    )


def _size(value: int | None) -> str:
    return UNKNOWN if value is None else format_size(value)


def _waste(result: Result) -> str:
    if not result.completed or result.max_reserved < result.max_allocated or result.max_reserved == 0:
        return UNKNOWN
    waste = result.max_reserved - result.max_allocated
    return f"{format_size(waste)} ({waste / result.max_reserved:.1%})"


def table(results: list[Result], *, with_min_capacity: bool) -> list[list[str]]:
    """The first row is the header, whose cells have two lines."""
    header = ["\nstrategy", "peak\nallocated", "reserved\nin warmup", "reserved\nafterwards", "\nwaste"]
    rows = [[*header, "driver calls\nper step", "driver calls\nafterwards", "smallest\ndevice"]]
    rows += [
        [
            result.name if result.completed else f"{result.name} (failed)",
            _size(result.max_allocated),
            _size(result.reserved_in_warmup),
            _size(result.reserved_after_warmup),
            _waste(result),
            UNKNOWN if result.calls_per_step is None else f"{result.calls_per_step:.1f}",
            UNKNOWN if result.calls_after_warmup is None else str(result.calls_after_warmup),
            _size(result.min_capacity),
        ]
        for result in results
    ]
    return rows if with_min_capacity else [row[:-1] for row in rows]


def table_as_text(rows: list[list[str]]) -> str:
    lines = [*zip(*(cell.split("\n") for cell in rows[0]), strict=True), *rows[1:]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )


def remarks(replays: list[Replayed]) -> list[str]:
    """What a reader needs in order not to misread the table."""
    found = ["Strategies ran on a simulated device. Waste is peak reserved less peak allocated"]
    steps = max(len(replayed["steps"]) for replayed in replays)
    if replays[0]["steps_estimated"] and steps > 0:
        found.append(f"The file marks no steps. Its repeating sizes suggest {steps}, which may be micro-batches")
    if all(replayed["driver_calls_per_step"] is None for replayed in replays):
        found.append("Driver calls per step are unknown: too few steps are marked, or repeat, after warmup")
    else:
        found.append("Driver calls per step leave out warmup and the first whole step after it")
    endless = [replayed["strategy"] for replayed in replays if replayed["completed"] and replayed["warmup_end"] is None]
    if endless:
        remedy = ". To see it end, add --warmup-steps 3" if steps > 3 else ""
        found.append(f"The job never called set_warmup(false), so warmup went on under {', '.join(endless)}{remedy}")
    for replayed in replays:
        name = replayed["strategy"]
        if not replayed["completed"]:
            found.append(f"{name} stopped at event {replayed['events'] + 1}: {replayed['out_of_memory'].rstrip('.')}")
        elif replayed["strategy_used"] != name:
            found.append(f"{name} fell back to {replayed['strategy_used']}")
        elif name == "cuda_malloc_async":
            found.append(f"{name} is an estimate: NVIDIA's driver places its blocks, and the simulator imitates that")
    return found
