"""Runs warmalloc-replay on the user's file, and presents what it found."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from warmalloc import _paths
from warmalloc._compare import data_pickle, report, results, snapshot
from warmalloc._errors import Error, InvalidArgumentError

_NONE_COMPLETED = 3  # The exit status, of warmalloc-replay too.
_TIMELINE_POINTS = 900


def _replay(trace: Path, arguments: argparse.Namespace) -> list[results.Replayed]:
    """Exits if it fails. It writes its own progress, warnings and errors to standard error."""
    command = [
        str(_paths.program("warmalloc-replay")),
        "--json",
        *(f"--strategy={name}" for name in arguments.strategy),
    ]
    for name in ("capacity", "warmup_steps", "max_events", "lag_events"):
        if (value := getattr(arguments, name)) is not None:
            command.append(f"--{name.replace('_', '-')}={value}")
    command += ["--min-capacity"] * arguments.min_capacity + ["--quiet"] * arguments.quiet
    command += [f"--timeline={_TIMELINE_POINTS}"] if arguments.html else []
    # Descriptors stay open for a file given as <(command).
    done = subprocess.run(
        [*command, "--", str(trace)], stdout=subprocess.PIPE, env=_paths.program_environment(), close_fds=False
    )
    if done.returncode < 0:
        raise Error(f"warmalloc-replay was ended by signal {-done.returncode}. If memory ran out, try --max-events")
    if done.returncode not in (0, _NONE_COMPLETED):
        raise SystemExit(done.returncode)
    replays: list[results.Replayed] = json.loads(done.stdout)
    return replays


def _read_snapshot(arguments: argparse.Namespace) -> snapshot.History:
    try:
        content = data_pickle.load(arguments.file, quiet=arguments.quiet)
        history = snapshot.read_history(content, arguments.device, quiet=arguments.quiet)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{arguments.file}: {error}") from None
    if arguments.max_events is not None and arguments.max_events < len(history.events):
        history.keep_first(arguments.max_events)
    return history


def _replay_history(history: snapshot.History, arguments: argparse.Namespace) -> list[results.Replayed]:
    try:
        with tempfile.NamedTemporaryFile("w", prefix="snapshot-", suffix=".csv") as trace:
            history.write_trace(trace.file)
            trace.flush()
            return _replay(Path(trace.name), arguments)
    except OSError as error:
        raise Error(f"cannot convert the snapshot in {tempfile.gettempdir()}: {error.strerror}") from error


def _check_page_path(page: Path, source: Path) -> None:
    """Before the long work, not after."""
    if page.exists() and source.exists() and page.samefile(source):
        raise InvalidArgumentError(f"--html {page} would overwrite the input")
    # As when `--html job-*.csv` expands to two traces.
    if page.is_file() and page.stat().st_size > 0 and page.suffix.lower() not in (".html", ".htm"):
        raise InvalidArgumentError(f"--html {page} would overwrite a file whose name does not end in .html")
    if page.is_dir() or not os.access(page if page.exists() else page.parent, os.W_OK):
        raise InvalidArgumentError(f"--html {page} cannot be written: name a file in a folder that exists")


def _print_json(replays: list[results.Replayed], extra: dict[str, int]) -> None:
    for_the_page = ("timeline", "plans")
    objects = ({key: value for key, value in replayed.items() if key not in for_the_page} for replayed in replays)
    print("[\n" + ",\n".join(json.dumps(item | extra, separators=(",", ":")) for item in objects) + "\n]")


def compare(arguments: argparse.Namespace) -> int:
    if arguments.html:
        _check_page_path(arguments.html, arguments.file)
    history = _read_snapshot(arguments) if data_pickle.is_pickle(arguments.file) else None
    if history is None and arguments.device is not None:
        raise InvalidArgumentError("--device applies only to a PyTorch snapshot; other files hold one device")
    replays = _replay_history(history, arguments) if history else _replay(arguments.file, arguments)
    found = [results.of_strategy(replayed) for replayed in replays]
    if history:
        found.append(results.of_pytorch(history, replays))
    rows = results.table(found, with_min_capacity=arguments.min_capacity)
    input_notes = history.notes if history else []
    notes = input_notes + results.remarks(replays)
    if arguments.json:
        for note in input_notes:
            print(f"warmalloc: {note}.", file=sys.stderr)
        _print_json(replays, {"pytorch_max_reserved": found[-1].max_reserved} if history else {})
    else:
        print(results.table_as_text(rows), "", *(f"{note}." for note in notes), sep="\n")

    if arguments.html:
        warnings = [warning[0].upper() + warning[1:] for warning in replays[0]["warnings"]]
        page = report.page(arguments.file.name, rows, warnings + notes, found, replays)
        try:
            arguments.html.write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            raise Error(f"cannot write {arguments.html}: {error.strerror}") from error
    return 0 if any(replayed["completed"] for replayed in replays) else _NONE_COMPLETED
