"""Runs warmalloc-replay on the user's file, and presents what it found."""

import argparse
import json
import os
import signal
import subprocess
import tempfile
from io import BufferedIOBase
from pathlib import Path

from warmalloc import _paths
from warmalloc._compare import archives, data_pickle, limits, profiler, report, snapshot
from warmalloc._compare.history import Conversion
from warmalloc._errors import Error, InvalidArgumentError

_NONE_COMPLETED = 3  # The exit status, of warmalloc-replay too.


def _options(arguments: argparse.Namespace, conversion: Conversion | None) -> list[str]:
    options = [f"--strategy={name}" for name in arguments.strategy]
    for name in ("capacity", "warmup_steps", "max_events", "lag_events"):
        if (value := getattr(arguments, name)) is not None:
            options.append(f"--{name.replace('_', '-')}={value}")
    options += [
        f"--{name.replace('_', '-')}" for name in ("json", "quiet", "no_set_warmup") if getattr(arguments, name)
    ]
    if arguments.min_capacity is not None:
        options.append("--min-capacity" if arguments.min_capacity else "--no-min-capacity")
    if conversion:
        options += [f"--name={arguments.file}", *(f"--note={note}" for note in conversion.notes)]
        if conversion.reserved:
            options.append(f"--recorded-peak={max(level for _, level in conversion.reserved)}")
    return options


def _replay(trace: Path, options: list[str]) -> int:
    """It writes its own results, progress, warnings and errors."""
    command = [str(_paths.program("warmalloc-replay")), *options, "--", str(trace)]
    # Descriptors stay open for a file given as <(command).
    status = subprocess.run(command, env=_paths.program_environment(), close_fds=False).returncode
    if status == -signal.SIGPIPE:
        raise BrokenPipeError
    if status < 0:
        raise Error(f"warmalloc-replay was ended by signal {-status}. If memory ran out, try --max-events")
    return status


def _convert(arguments: argparse.Namespace, trace: Path) -> Conversion | None:
    """Writes a file of PyTorch's as a trace. warmalloc-replay reads any other by itself."""
    head = limits.head(arguments.file)
    is_pickle = data_pickle.starts_pickle(head)
    if not is_pickle and not profiler.starts_json(head):
        if packing := archives.kind(head):
            raise InvalidArgumentError(
                f"{arguments.file} is {packing}. Unpack it, and name the trace, snapshot or profile: plain or gzipped"
            )
        if arguments.device is not None:
            raise InvalidArgumentError("--device applies only to PyTorch's files; others hold one device")
        return None

    def convert(content: BufferedIOBase) -> Conversion:
        if is_pickle:
            history = snapshot.read_history(data_pickle.load(content), arguments.device)
        else:
            history = profiler.read_history(content.read(), arguments.device)
        return history.convert(trace, arguments.max_events)

    try:
        return limits.read(arguments.file, convert, quiet=arguments.quiet)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{arguments.file}: {error}") from None
    except OSError as error:
        raise Error(f"cannot convert {arguments.file} in {tempfile.gettempdir()}: {error.strerror}") from error


def _check_page_path(page: Path, source: Path) -> None:
    """Before the long work, not after."""
    if page.exists() and source.exists() and page.samefile(source):
        raise InvalidArgumentError(f"--html {page} would overwrite the input")
    # As when `--html job-*.csv` expands to two traces.
    if page.is_file() and page.stat().st_size > 0 and page.suffix.lower() not in (".html", ".htm"):
        raise InvalidArgumentError(f"--html {page} would overwrite a file whose name does not end in .html")
    if page.is_dir() or not os.access(page if page.exists() else page.parent, os.W_OK):
        raise InvalidArgumentError(f"--html {page} cannot be written: name a file in a folder that exists")


def compare(arguments: argparse.Namespace) -> int:
    if arguments.html:
        _check_page_path(arguments.html, arguments.file)
    with tempfile.TemporaryDirectory(prefix="warmalloc-") as folder:
        converted, page_data = Path(folder, "trace.csv"), Path(folder, "page.json")
        conversion = _convert(arguments, converted)
        options = _options(arguments, conversion) + ([f"--page-data={page_data}"] if arguments.html else [])
        status = _replay(converted if conversion else arguments.file, options)
        if arguments.html and status in (0, _NONE_COMPLETED):
            page = report.page(arguments.file.name, json.loads(page_data.read_bytes()), conversion)
            try:
                arguments.html.write_text(page, encoding="utf-8", errors="replace")
            except OSError as error:
                raise Error(f"cannot write {arguments.html}: {error.strerror}") from error
    return status
