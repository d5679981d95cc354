"""Check every strategy on a GPU with data that it writes and reads back, and measure what calls cost there."""

import argparse
import os

from warmalloc import _paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="0", metavar="N", help="the GPU, as CUDA numbers them (default: 0)")
    parser.add_argument(
        "--strategy", action="append", default=[], metavar="NAME", help="check only this strategy; may be repeated"
    )
    parser.add_argument(
        "--only", action="append", default=[], metavar="PART", help="gpu, strategies, driver or costs; may be repeated"
    )
    parser.add_argument(
        "--thorough", action="store_true", help="price every size up to 1 GiB, and thousands of live handles"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object on each line")


def run(arguments: argparse.Namespace) -> int:
    program = str(_paths.program("warmalloc-selftest"))
    options = [f"--device={arguments.device}", *(f"--strategy={name}" for name in arguments.strategy)]
    options += [f"--only={part}" for part in arguments.only]
    options += [f"--{switch}" for switch in ("thorough", "json") if getattr(arguments, switch)]
    os.execve(program, [program, *options], _paths.program_environment())
