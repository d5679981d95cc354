"""Turns one device's history in a PyTorch memory snapshot into a trace."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from tqdm import tqdm

from warmalloc._errors import InvalidArgumentError

_HOW_TO_RECORD = (
    "Call torch.cuda.memory._record_memory_history() at the start of the job, run some ten steps, and call "
    'torch.cuda.memory._dump_snapshot("job.pickle") before turning the history off'
)
_FREES = ("free_requested", "free_completed", "free")
_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}

Record = dict[object, object]


class _Block(NamedTuple):
    size: int
    stream: int


class _Event(NamedTuple):
    address: int
    allocated: _Block | None  # None for a free.


@dataclass
class History:
    device: int
    events: list[_Event] = field(default_factory=list)
    # What PyTorch had reserved, from each number of events on.
    reserved: list[tuple[int, int]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def keep_first(self, events: int) -> None:
        del self.events[events:]
        self.reserved = [(position, level) for position, level in self.reserved if position < events]

    def write_trace(self, file: IO[str]) -> None:
        file.write("event,id,bytes,stream\n")
        ids: dict[int, int] = {}
        new_ids = itertools.count(1)
        for address, block in self.events:
            if block is None:
                file.write(f"free,{ids.pop(address)},,\n")
            else:
                ids[address] = next(new_ids)
                file.write(f"alloc,{ids[address]},{block.size},{block.stream}\n")


def _records(parent: Record, key: str) -> list[Record]:
    return _as_records(parent.get(key, []), key)


def _as_records(value: object, name: str) -> list[Record]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InvalidArgumentError(f'"{name}" is not a list of dictionaries, so this is not a PyTorch memory snapshot')
    return value


def _number(record: Record, key: str, default: int | None = None) -> int:
    value = record.get(key, default)
    if value is None:
        raise InvalidArgumentError(f'"{key}" is missing')
    if type(value) is not int:
        raise InvalidArgumentError(f'"{key}" is a {type(value).__name__}, not a whole number')
    if not 0 <= value < 1 << 64:
        raise InvalidArgumentError(f'"{key}" is {"negative" if value < 0 else "too large"}')
    return value


def _live_blocks(segments: list[Record]) -> Iterator[tuple[int, _Block]]:
    for segment in segments:
        address = _number(segment, "address", 0)
        for block in _records(segment, "blocks"):
            address = _number(block, "address", address)  # Older releases give only the order.
            size = _number(block, "size")
            if block.get("state") != "inactive":
                yield address, _Block(_number(block, "requested_size", 0) or size, _number(segment, "stream", 0))
            address += size


class _Converter:
    """A block ends at free_completed, as in PyTorch's own count of requested bytes: until then a stream uses it."""

    def __init__(self, entries: list[Record]) -> None:
        self._frees_complete_apart = any(entry.get("action") == "free_completed" for entry in entries)
        self.events: list[_Event] = []
        self.older: dict[int, _Block] = {}
        self.seen: set[int] = set()
        self.reserved_changes: list[tuple[int, int]] = []
        self.out_of_memory_errors = 0
        self._live: set[int] = set()
        self._awaiting: set[int] = set()

    def add(self, entry: Record) -> None:
        action = entry.get("action")
        if not isinstance(action, str):
            raise InvalidArgumentError('"action" is missing or not text')
        if action == "alloc" or action in _FREES:
            address, block = _number(entry, "addr"), _Block(_number(entry, "size"), _number(entry, "stream", 0))
            if action == "alloc":
                self._allocate(address, block)
            else:
                self._free(address, block, complete=action != "free_requested" or not self._frees_complete_apart)
            self.seen.add(address)
        elif action in _SEGMENT_SIGNS:
            self.reserved_changes.append((len(self.events), _SEGMENT_SIGNS[action] * _number(entry, "size")))
        elif action == "oom":
            self.out_of_memory_errors += 1

    def _allocate(self, address: int, block: _Block) -> None:
        if address in self._awaiting:
            self._free(address, block, complete=True)
        if address in self._live:
            raise InvalidArgumentError(f"address {address:#x} is allocated while it is still live")
        self._live.add(address)
        self.events.append(_Event(address, block))

    def _free(self, address: int, block: _Block, *, complete: bool) -> None:
        if address not in self.seen:
            self.older[address] = block
            self._live.add(address)
        if address not in self._live:
            raise InvalidArgumentError(f"address {address:#x} has already been freed")
        if complete:
            self._live.remove(address)
            self._awaiting.discard(address)
            self.events.append(_Event(address, None))
        else:
            self._awaiting.add(address)


def _choose_device(histories: list[list[Record]], wanted: int | None) -> tuple[int, list[str]]:
    counts = [sum(entry.get("action") in ("alloc", *_FREES) for entry in entries) for entries in histories]
    recorded = [device for device, count in enumerate(counts) if count]
    if not recorded:
        raise InvalidArgumentError(f"the snapshot has no allocation history. {_HOW_TO_RECORD}")
    listed = ", ".join(map(str, recorded))
    if wanted is not None:
        if wanted not in recorded:
            raise InvalidArgumentError(f"the snapshot has no history for device {wanted}, only for: {listed}")
        return wanted, []
    busiest = max(recorded, key=counts.__getitem__)
    note = f"The snapshot holds devices {listed}. This is device {busiest}, the busiest; choose with --device"
    return busiest, [note] if len(recorded) > 1 else []


def _reserved_over_time(changes: list[tuple[int, int]], at_end: int, first_event: int) -> list[tuple[int, int]]:
    """The history may start late, so the level is worked back from the segments that were left."""
    levels = list(itertools.accumulate((change for _, change in changes), initial=0))
    at_start = max(at_end - levels[-1], -min(levels))
    positions = [0, *(first_event + position for position, _ in changes)]
    return [(position, at_start + level) for position, level in zip(positions, levels, strict=True)]


def read_history(snapshot: object, wanted_device: int | None, *, quiet: bool) -> History:
    if isinstance(snapshot, list):  # As torch.cuda.memory_snapshot() gives it.
        snapshot = {"segments": snapshot}
    if not isinstance(snapshot, dict) or not {"segments", "device_traces"} & snapshot.keys():
        raise InvalidArgumentError(f"this pickle is not a PyTorch memory snapshot. {_HOW_TO_RECORD}")
    traces = snapshot.get("device_traces", [])
    histories = [
        _as_records(entries, "device_traces") for entries in (traces if isinstance(traces, list) else [traces])
    ]
    device, notes = _choose_device(histories, wanted_device)

    converter = _Converter(histories[device])
    entries = tqdm(histories[device], desc="converting", unit_scale=True, delay=1, leave=False, disable=quiet)
    for index, entry in enumerate(entries):
        try:
            converter.add(entry)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"device_traces[{device}][{index}]: {error}") from None
    try:
        segments = [segment for segment in _records(snapshot, "segments") if _number(segment, "device", 0) == device]
        reserved_at_end = sum(_number(segment, "total_size") for segment in segments)
        untouched = {address: block for address, block in _live_blocks(segments) if address not in converter.seen}
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"segments: {error}") from None

    older = [_Event(*item) for item in sorted((converter.older | untouched).items())]
    if older:
        notes.append(f"The history starts late. Blocks older than it ({len(older)}) are allocated first, by address")
    if converter.out_of_memory_errors:
        notes.append(f"Requests for which PyTorch ran out of memory ({converter.out_of_memory_errors}) are left out")
    if any(segment.get("segment_pool_id", (0, 0)) not in ((0, 0), [0, 0]) for segment in segments):
        notes.append("Blocks of CUDA graphs' private pools are replayed as ordinary ones, which understates the peak")
    if not converter.reserved_changes:
        notes.append("The history has no segment entries, so PyTorch's row shows only what was reserved at the dump")
    reserved = _reserved_over_time(converter.reserved_changes, reserved_at_end, len(older))
    return History(device, older + converter.events, reserved, notes)
