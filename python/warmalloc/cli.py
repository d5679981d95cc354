"""The `warmalloc` command."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import warmalloc
from warmalloc._console import error_line

_COMMANDS = ("run", "compare", "hold", "watch", "env", "selftest")


class _PrintVersion(argparse.Action):
    """Like action="version", but loads the library only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"warmalloc {warmalloc.__version__}")
        parser.exit()


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="warmalloc", description=warmalloc.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    for name in _COMMANDS:
        command = importlib.import_module(f"warmalloc.commands.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run_command=command.run)
    return parser


def _drop_output() -> None:
    """Or Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _make_parser().parse_args(argv)
        status: int = arguments.run_command(arguments)
        if arguments.command != "run":  # That one's output is the program's.
            sys.stdout.flush()
    except (warmalloc.Error, warmalloc.OutOfMemoryError) as error:
        print(error_line(error), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As in `warmalloc env | head`.
        _drop_output()
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(error_line(error), file=sys.stderr)
        _drop_output()
        return 1
    return status
