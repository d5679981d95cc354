"""Measures the traces, and rewrites what lies between `<!-- figures: NAME -->` and `<!-- end -->` in each page.

`make figures` starts it under tests/standin/run, with a Python that has a CUDA build of PyTorch.
"""

import argparse
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import ROOT, Bench, MeasurementError, Row
from tables import KINDS, PARTS
from tqdm import tqdm

PART = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def measure_all(traces: list[Path], build: Path) -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="warmalloc-figures-") as scratch:
        bench = Bench(build, Path(scratch))
        with ThreadPoolExecutor(int(os.environ.get("JOBS", os.cpu_count() or 1))) as pool:
            rows = list(tqdm(pool.map(bench.measure, traces), "replaying", len(traces), disable=None))
        # One at a time, or they would slow each other.
        for row, trace in zip(rows, tqdm(traces, "timing", disable=None), strict=True):
            row.call_ns = bench.time_calls(trace)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="+", type=Path, metavar="PAGE")
    parser.add_argument("--build", type=Path, default=ROOT / "build/release", help="default: build/release")
    parser.add_argument("--traces", nargs="+", type=Path, metavar="KIND/FILE", help="default: all of bench/traces")
    arguments = parser.parse_args()
    traces = arguments.traces or [
        trace for kind in KINDS for trace in sorted((ROOT / "bench/traces" / kind).glob("*.csv.gz"))
    ]
    try:
        for page in arguments.pages:
            if unknown := {part[2] for part in PART.finditer(page.read_text())} - set(PARTS):
                parser.error(f"{page} asks for {', '.join(sorted(unknown))}; there are {', '.join(PARTS)}")
        rows = measure_all(traces, arguments.build)
        for page in arguments.pages:
            page.write_text(PART.sub(lambda part: f"{part[1]}{PARTS[part[2]](rows)}\n{part[3]}", page.read_text()))
    except (MeasurementError, OSError) as error:
        sys.exit(f"figures: {error}")


if __name__ == "__main__":
    main()
