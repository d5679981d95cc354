"""Run a script, a module or any command, with warmalloc as PyTorch's allocator in every Python process."""

import argparse
import signal

import warmalloc
from warmalloc import _executable, _launch, _main_module
from warmalloc._console import positive_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [-q] [--trainer-count N] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    parser.add_argument("-q", "--quiet", action="store_true", help="print no summary at the end")
    parser.add_argument(
        "--trainer-count", type=positive_count, metavar="N", help="share the host's processors among N trainers"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")


def run(arguments: argparse.Namespace) -> int:
    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not words or not words[0]:
        raise warmalloc.InvalidArgumentError("name what to run: a script, a command, or -m and a module")
    command = None if arguments.is_module else _executable.find_command(words[0])
    if arguments.trainer_count is not None:
        warmalloc.configure_host_threads(arguments.trainer_count)
    _launch.export(arguments.quiet)
    if command is not None:
        _executable.execute(command, words)
    _launch.attach_if_enabled()

    start = _main_module.run_module if arguments.is_module else _main_module.run_script
    try:
        start(words[0], words[1:])
    except (Exception, KeyboardInterrupt) as error:
        _main_module.report(error)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0
