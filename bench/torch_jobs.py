"""What the PyTorch memory benchmarks share: each job runs in a process of its own, and gets a row of a table."""

import argparse
import ctypes
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

os.environ.setdefault("NULLGPU_COPY_LIMIT_BYTES", "0")  # Every value read back is then zero, and never a stale byte.

import torch

GIB = 1 << 30
MEMORY_CALLS = ("cudaMalloc", "cudaFree", "cuMemCreate", "cuMemRelease", "cuMemMap", "cuMemUnmap", "cuMemSetAccess")

Job = Callable[[], Iterator[None]]  # It yields after each step.

standin = ctypes.CDLL(None)


def ledger() -> Any:
    standin.nullgpu_ledger.restype = ctypes.c_char_p
    return json.loads(standin.nullgpu_ledger())


def measure(name: str, job: Job) -> None:
    try:
        calls = [0, *(sum(ledger()["calls"].get(call, 0) for call in MEMORY_CALLS) for _ in job())]
    except torch.OutOfMemoryError:
        sys.exit(f"{name:26}out of memory")
    torch.cuda.synchronize()
    if standin.nullgpu_take_fault():
        sys.exit(f"{name:26}memory went away under queued work")
    allocated, held = torch.cuda.max_memory_allocated(), ledger()["peak_bytes"]
    sizes = f"{allocated / GIB:14.3f}{held / GIB:12.3f}{held / allocated:8.4f}"
    print(f"{name:26}{sizes}{calls[-1]:14}{calls[-1] - calls[-2]:11}", flush=True)


def main(description: str | None, jobs: Mapping[str, Job]) -> int:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(jobs)}")
    names = parser.parse_args().names or list(jobs)
    if unknown := [name for name in names if name not in jobs]:
        parser.error(f"no such job: {', '.join(unknown)}")
    if not hasattr(standin, "nullgpu_ledger"):
        parser.error("start it with tests/standin/run, whose ledger it reads")

    columns = f"{'allocated GiB':>14}{'driver GiB':>12}{'ratio':>8}{'driver calls':>14}{'last step':>11}"
    print(f"{torch.cuda.get_allocator_backend():26}{columns}", flush=True)
    failed = False
    for name in names:
        child = multiprocessing.get_context("fork").Process(target=measure, args=(name, jobs[name]))
        child.start()
        child.join()
        failed |= child.exitcode != 0
    return int(failed)
