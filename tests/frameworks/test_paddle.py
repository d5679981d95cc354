"""Paddle's real CPU wheel. The stand-in's device memory is host memory, so here kernels compute real values."""

import ctypes
import json
import os
import subprocess
import sys
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest
import train

import warmalloc

HERE = Path(__file__).parent
MIB = 1 << 20


def run(*arguments, **variables):
    return json.loads(subprocess.check_output([sys.executable, *arguments], env=os.environ | variables))


@pytest.fixture(scope="module")
def native():
    return run(train.__file__)


@pytest.fixture(scope="module")
def roomy():
    return run(train.__file__, "--warmalloc")


@pytest.fixture(scope="module")
def tight(roomy):
    """So near the limit, memory has to move whatever that costs."""
    limit = roomy["stats"]["max_allocated"] // MIB + 10
    return run(HERE / "paddle_job.py", Path(train.__file__).parent, FLAGS_gpu_memory_limit_mb=str(limit))


def test_the_model_learns_on_paddles_own_allocator(native):
    assert native["losses"][-1] < 0.5 * native["losses"][0]
    assert native["stats"]["allocations"] == 0


def test_the_example_has_the_same_losses_bit_for_bit(native, roomy):
    assert roomy["losses"] == native["losses"]
    assert roomy["stats"]["planned_requests"] > 0


def test_losses_are_the_same_through_moves_a_plan_an_emptied_cache_and_a_refusal(native, tight):
    assert tight["losses"] == native["losses"]
    assert tight["stats"]["pages_moved"] > 0
    assert tight["stats"]["planned_requests"] > 0


def test_losses_are_the_same_through_a_sleep(native, tight):
    assert tight["sleep"]["held"] == 0
    assert tight["sleep"]["saved"] >= tight["sleep"]["live"] > MIB
    assert tight["losses"] == native["losses"]


def test_a_shortage_is_a_memory_error_with_warmallocs_message(tight):
    assert "out of memory on device 0: requested 4.00 GiB" in tight["refusal"]


@pytest.fixture(scope="module")
def probe():
    library = train.load_extension(HERE / "paddle_probe.cc")
    for name, result, *arguments in [
        ("make_stack", c_void_p, c_int),
        ("set_stream", None, c_void_p, c_void_p),
        ("take", c_void_p, c_void_p, c_size_t),
        ("address", c_void_p, c_void_p),
        ("record", None, c_void_p, c_void_p, c_void_p),
        ("give_back", None, c_void_p),
        ("release", c_uint64, c_void_p),
    ]:
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


@pytest.fixture
def streams(standin):
    """Two, whose work stays unfinished until it is waited for."""
    handles = [c_void_p(), c_void_p()]
    assert standin.cudaSetDevice(0) == 0
    assert [standin.cudaStreamCreateWithFlags(ctypes.byref(handle), 1) for handle in handles] == [0, 0]
    standin.nullgpu_set_lag(1_000_000)
    yield [handle.value for handle in handles]
    standin.nullgpu_set_lag(0)


def test_a_block_belongs_to_the_stream_of_its_allocator(probe, streams):
    for stream in streams:
        stack = probe.make_stack(0)
        probe.set_stream(stack, stream)
        block = probe.take(stack, 8 * MIB)
        chunks = warmalloc.allocator().chunks()
        assert [c.stream for c in chunks if 0 <= probe.address(block) - c.address < c.size] == [stream]
        probe.give_back(block)
    assert warmalloc.allocated() == 0


@pytest.mark.parametrize("how", ["recorded", "made the default later"])
def test_a_freed_block_waits_for_another_stream_that_was(probe, streams, standin, how):
    stack = probe.make_stack(0)
    probe.set_stream(stack, streams[0])
    block = probe.take(stack, 8 * MIB)
    assert standin.cudaMemsetAsync(c_void_p(probe.address(block)), 1, c_size_t(256), c_void_p(streams[1])) == 0
    if how == "recorded":
        probe.record(stack, block, streams[1])
    else:
        probe.set_stream(stack, streams[1])
    probe.give_back(block)
    assert warmalloc.stats().pending == 8 * MIB


def test_release_gives_back_the_memory_of_its_own_device_and_says_how_much(probe):
    stack = probe.make_stack(1)
    probe.give_back(probe.take(stack, 64 * MIB))
    held = warmalloc.reserved(1)
    assert probe.release(stack) == held >= 64 * MIB
    assert warmalloc.reserved(1) == 0
