"""Loads a pickle as plain data. No class or function that the file names is ever looked up."""

import contextlib
import gzip
import io
import pickle
import re
import resource
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from warmalloc._errors import InvalidArgumentError

LARGEST_PICKLE = 16 << 30
LARGEST_EXPANSION = 500  # Binds only past the allowance.
EXPANSION_ALLOWANCE = 64 << 20

_GZIP_MARK = b"\x1f\x8b"
# Protocols 2 and later announce themselves. Earlier ones start with a container or with a global's two names.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|\([dl]p\d+\n|[}\]]q[\x00\x01]|c[\w.]+\n[\w.]+\n[(pq.]")


def is_pickle(path: Path) -> bool:
    """Goes by content, and looks inside gzip. A pipe is left unread, and so is never one."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            head = file.read(4096)
        if head.startswith(_GZIP_MARK):
            head = zlib.decompressobj(zlib.MAX_WBITS + 16).decompress(head, 256)
    except (OSError, zlib.error):
        return False  # The trace reader will say what is wrong.
    return _PICKLE_START.match(head) is not None


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        named = ascii(f"{module}.{name}"[:100])
        raise InvalidArgumentError(f"refused: the pickle names {named}, and a snapshot holds only plain data")


class _Metered(io.RawIOBase):
    """Reads a file, gzipped or not, within the limits."""

    def __init__(self, file: io.BufferedReader, progress: "tqdm[NoReturn]") -> None:
        self._file = file
        self._content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MARK) else file
        self._progress = progress
        self._produced = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = self._content.readinto(buffer[: 1 << 20])
        self._produced += count
        consumed = self._file.tell()
        self._progress.update(consumed - self._progress.n)
        _require_within_size_limit(self._produced)
        if self._produced > max(EXPANSION_ALLOWANCE, LARGEST_EXPANSION * consumed):
            raise InvalidArgumentError(
                f"the decompressed size is past the limit of {LARGEST_EXPANSION} times the file's"
            )
        return count


def _require_within_size_limit(size: int) -> None:
    if size > LARGEST_PICKLE:
        raise InvalidArgumentError(f"the snapshot is larger than the limit of {LARGEST_PICKLE >> 30} GiB")


@contextlib.contextmanager
def _memory_growth_capped(extra_bytes: int) -> Iterator[None]:
    """A few damaged bytes can make the unpickler ask for, and fill, all of the machine's memory."""
    previous = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    cap = min(limit for limit in (in_use + extra_bytes, *previous) if limit != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_AS, (cap, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, previous)


def load(path: Path, *, quiet: bool) -> object:
    size = path.stat().st_size
    _require_within_size_limit(size)
    progress = tqdm(desc="reading", total=size, unit="B", unit_scale=True, delay=1, leave=False, disable=quiet)
    with progress, path.open("rb") as file, _memory_growth_capped((1 << 30) + 4 * LARGEST_EXPANSION * size):
        try:
            return _DataUnpickler(io.BufferedReader(_Metered(file, progress))).load()
        except InvalidArgumentError:
            raise
        except MemoryError as error:
            raise InvalidArgumentError("the pickle is damaged, or too large for this machine's memory") from error
        except Exception as error:  # Bad data can raise nearly anything.
            raise InvalidArgumentError(f"the pickle is damaged or cut short: {str(error)[:100]!a}") from error
