"""The real CUDA provider, through examples/onnxruntime."""

import ctypes
import os
import re
import subprocess
import sys

import infer
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import warmalloc

MIB = 1 << 20


def test_the_example_reserves_about_what_it_uses():
    output = subprocess.check_output([sys.executable, infer.__file__], text=True)
    reserved, allocated = map(int, re.fullmatch(r"(\d+) MiB reserved for (\d+) MiB\n", output).groups())
    assert 2048 <= allocated <= reserved <= 1.1 * allocated


def test_growing_inputs_take_less_than_with_the_providers_own_arena(driver_peak):
    peaks = []
    for options in ({}, warmalloc.onnxruntime.provider_options()):
        driver_peak()
        session = infer.open_session(options)
        for length in range(256, 4097, 256):
            infer.infer(session, length)
        del session
        peaks.append(driver_peak())
    assert 2048 * MIB < peaks[1] < 0.8 * peaks[0]
    assert warmalloc.allocated() == 0


def test_each_session_draws_on_its_own_device_whichever_is_current():
    sessions = [infer.open_session(warmalloc.onnxruntime.provider_options(device)) for device in (1, 0)]
    infer.infer(sessions[0], 1024)
    assert warmalloc.max_allocated(1) >= 64 * MIB > warmalloc.max_allocated(0)
    infer.infer(sessions[1], 2048)
    assert warmalloc.max_allocated(0) >= 256 * MIB > warmalloc.max_allocated(1)


def test_a_failed_request_is_an_error_with_its_cause_in_the_log_and_the_session_goes_on(capfd):
    session = infer.open_session(warmalloc.onnxruntime.provider_options())
    warmalloc.allocator().set_limit(256 * MIB)
    with pytest.raises(Fail, match="CUDAExternalAllocator::Alloc"):
        infer.infer(session, 4096)
    assert "out of memory on device 0: requested 1.00 GiB" in capfd.readouterr().err
    assert infer.infer(session, 256).shape == (16, 256, infer.WIDTH)


def test_a_missing_or_simulated_device_is_refused_at_once():
    with pytest.raises(warmalloc.NoDeviceError):
        warmalloc.onnxruntime.provider_options(2)
    command = [sys.executable, "-c", "import warmalloc; warmalloc.onnxruntime.provider_options()"]
    simulated = os.environ | {"FLAGS_warmalloc_device": "simulated"}
    assert (
        "Unset FLAGS_warmalloc_device" in subprocess.run(command, env=simulated, capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("device", [-1, 2, 64])
def test_the_c_functions_are_null_for_a_missing_device(device):
    library = ctypes.CDLL(warmalloc._core.__file__)
    library.warmalloc_get_onnxruntime_functions.restype = warmalloc.onnxruntime._Functions
    library.warmalloc_last_error.restype = ctypes.c_char_p
    assert library.warmalloc_get_onnxruntime_functions(device).gpu_external_alloc is None
    assert str(device).encode() in library.warmalloc_last_error()


def test_the_providers_request_to_empty_the_cache_reaches_its_device_alone():
    for device in (0, 1):
        allocator = warmalloc.allocator(device)
        allocator.deallocate(allocator.allocate(64 * MIB))
    ctypes.CFUNCTYPE(None)(int(warmalloc.onnxruntime.provider_options(1)["gpu_external_empty_cache"]))()
    assert warmalloc.reserved(0) >= 64 * MIB > warmalloc.reserved(1)
