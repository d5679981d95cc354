"""Runs under tests/standin/run; scripts/test-frameworks sets that up."""

import ctypes
import gc
import json
import os
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

os.environ.update(NULLGPU_DEVICES="2", OMP_NUM_THREADS="1")
sys.path += [str(EXAMPLES / "paddle"), str(EXAMPLES / "onnxruntime")]


@pytest.fixture
def standin():
    return ctypes.CDLL(None)


@pytest.fixture
def driver_peak(standin):
    """Gives the most that the driver has handed out on a device, since the last call."""
    standin.nullgpu_ledger.restype = ctypes.c_char_p

    def read(device=0):
        peak = json.loads(standin.nullgpu_ledger())["devices"][device]["peak_bytes"]
        standin.nullgpu_reset_peak()
        return peak

    return read


@pytest.fixture(autouse=True)
def _empty_devices(standin):
    import warmalloc

    gc.collect()
    warmalloc.empty_cache()
    for device in warmalloc.active_devices():
        warmalloc.allocator(device).set_limit(0)
        warmalloc.reset_peak_stats(device)
    standin.nullgpu_reset_peak()
