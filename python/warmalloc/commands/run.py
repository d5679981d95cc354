"""Run a Python script or module, unchanged, with warmalloc as PyTorch's allocator."""

import argparse
import atexit
import functools
import importlib
import os
import signal
import sys
import threading

import warmalloc
from warmalloc import _main_module
from warmalloc._console import error_line, positive_count
from warmalloc._import_hook import after_import
from warmalloc._summary import summarise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [-q] [--trainer-count N] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-q", "--quiet", action="store_true", help="print no summary at the end")
    parser.add_argument(
        "--trainer-count", type=positive_count, metavar="N", help="share the host's processors among N trainers"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="the program and its arguments")


def run(arguments: argparse.Namespace) -> int:
    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not words:
        raise warmalloc.InvalidArgumentError("name what to run: warmalloc run SCRIPT, or warmalloc run -m MODULE")
    if not arguments.is_module:
        _main_module.check_script(words[0])
    if arguments.trainer_count is not None:
        warmalloc.configure_host_threads(arguments.trainer_count)
    _attach(arguments.quiet, is_child=False)

    start = _main_module.run_module if arguments.is_module else _main_module.run_script
    try:
        start(words[0], words[1:])
    except (Exception, KeyboardInterrupt) as error:
        _main_module.report(error)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _attach(quiet: bool, is_child: bool) -> None:
    owner = os.getpid()
    # Waiting for the program's own import lets it set CUDA_VISIBLE_DEVICES or a flag first.
    after_import("torch", _install)
    after_import("multiprocessing.spawn", lambda: _follow_children(quiet))
    after_import("multiprocessing.util", lambda: _finish_forked_children(quiet, owner))
    atexit.register(_finish, owner, quiet, is_child)


def _install() -> None:
    try:
        integration = importlib.import_module("warmalloc.torch")
        integration.install()
    except warmalloc.Error as error:
        # Not an exception that the program could take for a missing torch, and carry on without warmalloc.
        raise SystemExit(error_line(error)) from error


class _AttachWhenUnpickled:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet

    def __reduce__(self) -> tuple[object, ...]:
        return _attach, (self._quiet, True)


def _follow_children(quiet: bool) -> None:
    """Reaches the fresh interpreters of torch.multiprocessing.spawn, which would otherwise use PyTorch's allocator.

    They unpickle the preparation data before they import the script.
    """
    spawn = vars(sys.modules["multiprocessing.spawn"])
    prepare = spawn["get_preparation_data"]
    spawn["get_preparation_data"] = lambda name: {**prepare(name), "warmalloc": _AttachWhenUnpickled(quiet)}


def _finish_forked_children(quiet: bool, owner: int) -> None:
    """They leave through os._exit, which runs multiprocessing's finalisers but no exit handler."""
    util = sys.modules["multiprocessing.util"]

    def finish_last() -> None:
        vars(threading)["_shutdown"]()  # Joins the child's threads, as multiprocessing is about to.
        _finish(os.getpid(), quiet, True)

    def in_child(_: object) -> None:
        # One that inherits an allocator cannot use it, and would only repeat its parent's figures.
        if os.getpid() == owner or not _active_devices():
            util.Finalize(None, finish_last, exitpriority=-sys.maxsize)

    util.register_after_fork(warmalloc, in_child)


def _active_devices() -> list[int]:
    return warmalloc.active_devices() if "warmalloc._core" in sys.modules else []


@functools.cache  # In some children, both the finaliser and the exit handler run.
def _finish(owner: int, quiet: bool, is_child: bool) -> None:
    devices = _active_devices()
    if os.getpid() != owner or (is_child and not devices):
        return
    if is_child:
        warmalloc.flush_traces()
    if quiet:
        return
    lines = summarise({device: warmalloc.stats(device) for device in devices}, "torch" in sys.modules)
    prefix = f"warmalloc[rank {os.environ['RANK']}]" if "RANK" in os.environ else "warmalloc"
    sys.stderr.write("".join(f"{prefix}: {line}\n" for line in lines))  # One write, so that ranks do not interleave.
