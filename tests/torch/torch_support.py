"""Sizes, the stand-in's ledger, and child processes."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30
CAPACITY = 8 * GIB
PROGRAMS = Path(__file__).parent / "programs"

standin = ctypes.CDLL(None)


def ledger():
    standin.nullgpu_ledger.restype = ctypes.c_char_p
    return json.loads(standin.nullgpu_ledger())


def held(device=0):
    """What the driver has handed out."""
    return ledger()["devices"][device]["current_bytes"]


def block(size, device="cuda"):
    import torch

    return torch.empty(size, dtype=torch.uint8, device=device)


@contextlib.contextmanager
def limit(size):
    import warmalloc

    warmalloc.allocator(0).set_limit(size)
    try:
        yield
    finally:
        warmalloc.allocator(0).set_limit(0)


@contextlib.contextmanager
def memory_fraction(fraction):
    import torch

    torch.cuda.set_per_process_memory_fraction(fraction)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def expandable_segments_off():
    import torch

    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def is_mapped(address):
    attributes = (ctypes.c_int * 64)()
    assert standin.cudaPointerGetAttributes(attributes, ctypes.c_void_p(address)) == 0
    return attributes[0] != 0


def overlap(address, other, size):
    return abs(address - other) < size


def python(*arguments, status=0, **variables):
    """It starts as from a user's shell, without the allocator settings that the plug-in has announced here."""
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_ALLOC_CONF")}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | variables,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result
