"""Runs under tests/standin/run; scripts/test-torch sets that up. Importing torch is slow, so tests share a process."""

import gc
import os

import pytest
from torch_support import CAPACITY, GIB

os.environ.update(NULLGPU_DEVICES="2", NULLGPU_MEMORY_GIB=str(CAPACITY // GIB), HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")


def pytest_addoption(parser):
    parser.addoption("--native", action="store_true", help="leave PyTorch's own allocator in place")


def pytest_configure(config):
    config.addinivalue_line("markers", "as_native: also passes with --native, and one test checks that it does")
    if not config.getoption("--native"):
        import warmalloc.torch

        with pytest.MonkeyPatch.context() as patch:  # The project's warnings, which must never stop a user's compiler.
            patch.setenv("CXX", f"{os.environ.get('CXX', 'c++')} -Wall -Wextra -Wshadow -Werror")
            warmalloc.torch.install()


def pytest_collection_finish():
    gc.freeze()  # Or each collection below would walk all of torch.


@pytest.fixture(autouse=True)
def _empty_devices():
    import torch

    torch.cuda.init()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    for device in range(torch.cuda.device_count()):
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.reset_accumulated_memory_stats(device)
