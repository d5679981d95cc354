"""Show what each strategy would reserve for a recorded job."""

import argparse
from pathlib import Path

from warmalloc._console import positive_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "No GPU is used. FLAGS_ variables apply as they would to the job."
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a warmalloc trace, a PyTorch memory snapshot or an RMM log")
    add("-s", "--strategy", action="append", default=[], metavar="NAME", help="may be repeated (default: all)")
    add("--min-capacity", action="store_true", help="find the smallest device on which each strategy completes")
    add("--capacity", metavar="SIZE", help="the simulated device's memory, such as 80GiB (default: 1TiB)")
    add("--json", action="store_true", help="print the array of warmalloc-replay --json")
    add("--html", type=Path, metavar="PAGE", help="also write a self-contained page with charts")
    add("--device", type=int, metavar="N", help="which of a snapshot's devices to take (default: the busiest)")
    add("--warmup-steps", type=int, metavar="N", help="end warmup after this step, whatever the file says")
    add("--lag-events", type=positive_count, metavar="N", help="let streams finish this many events behind the host")
    add("--max-events", type=positive_count, metavar="N", help="replay only this many events")
    add("-q", "--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> int:
    from warmalloc._compare.comparison import compare

    return compare(arguments)
