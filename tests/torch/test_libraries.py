"""Libraries that know of mapped memory only as PyTorch's `expandable_segments`."""

import contextlib
import ctypes
import os
import sys

import pytest
import torch
from torch_support import GIB, MIB, block, expandable_segments_off, held, python, standin

pytestmark = pytest.mark.filterwarnings("ignore:expandable_segments is off")
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def cuda_ipc_takes(tensor):
    range_start, base = 11, ctypes.c_size_t()
    standin.cuPointerGetAttribute(ctypes.byref(base), range_start, ctypes.c_size_t(tensor.data_ptr()))
    status = standin.cudaIpcGetMemHandle(ctypes.create_string_buffer(64), ctypes.c_void_p(base.value))
    standin.cudaGetLastError()  # Or the next launch would report it.
    return status == 0


def eager_and_captured():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        captured = block(4 * MIB).zero_()
    return [block(4 * MIB), captured]


def test_memory_is_plain_for_as_long_as_a_library_switches_expandable_segments_off():
    assert [cuda_ipc_takes(tensor) for tensor in eager_and_captured()] == [False, False]
    with expandable_segments_off():
        assert [cuda_ipc_takes(tensor) for tensor in eager_and_captured()] == [True, True]
    assert [cuda_ipc_takes(tensor) for tensor in eager_and_captured()] == [False, False]


def test_the_switch_holds_for_each_request_of_a_graph_pool():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        before = block(4 * MIB).zero_()
        with expandable_segments_off():
            plain = block(64 * MIB).zero_()
        after = block(4 * MIB).zero_()
    assert [cuda_ipc_takes(tensor) for tensor in (before, plain, after)] == [False, True, False]


def test_a_graph_pool_that_began_with_plain_memory_still_grows_in_place():
    pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in range(9)]
    before = torch.cuda.memory_reserved()
    with expandable_segments_off(), torch.cuda.graph(graphs[0], pool=pool):
        block(20 * MIB).zero_()
    for count, graph in enumerate(graphs[1:], 1):
        with torch.cuda.graph(graph, pool=pool):
            block(count * 128 * MIB).zero_()
    assert torch.cuda.memory_reserved() - before < GIB + 64 * MIB


@pytest.mark.parametrize("freed_in_a_capture", [False, True])
def test_plain_memory_is_a_cache_like_the_rest(freed_in_a_capture):
    with expandable_segments_off():
        tensor = block(6 * GIB)
    with torch.cuda.graph(torch.cuda.CUDAGraph()) if freed_in_a_capture else contextlib.nullcontext():
        block(MIB).zero_()
        del tensor
    block(6 * GIB)
    with expandable_segments_off():
        assert [segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()].count((0, 0)) > 0
        block(6 * GIB)
    torch.cuda.empty_cache()
    assert held() < GIB


def test_their_guards_find_the_setting_in_the_environment():
    assert all("expandable_segments:True" in os.environ[name] for name in VARIABLES)


REPORT = """
import os, torch, warmalloc.torch
warmalloc.torch.install()
{}
tensor = torch.empty(4 << 20, dtype=torch.uint8, device="cuda")
print(os.environ.get("PYTORCH_CUDA_ALLOC_CONF"), torch.cuda.memory_snapshot()[0]["is_expandable"])
"""


@pytest.mark.parametrize(
    ("variables", "statement", "expected"),
    [
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, "", "expandable_segments:False False"),
        ({"FLAGS_warmalloc_strategy": "auto_growth"}, "", "None False"),
        (
            {},
            'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "pinned_num_register_threads:2"',
            "pinned_num_register_threads:2,expandable_segments:True True",
        ),
        (
            dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "WARMALLOC_ANNOUNCED_ALLOC_CONF"), "expandable_segments:True")
            | {"PYTORCH_ALLOC_CONF": "expandable_segments:False"},
            "",
            "expandable_segments:False False",
        ),
    ],
    ids=["switched off", "another strategy", "replaced after the import", "replaced for a child"],
)
def test_the_setting_says_what_is_so(variables, statement, expected):
    assert python("-c", REPORT.format(statement), **variables).stdout.strip() == expected


def test_torch_memory_saver_refuses_as_it_does_under_expandable_segments():
    program = """
import torch
from torch_memory_saver import torch_memory_saver as saver
saver.hook_mode = "torch"
with saver.region():
    torch.empty(4 << 20, dtype=torch.uint8, device="cuda")
"""
    assert "expandable_segments" in python("-m", "warmalloc", "run", sys.executable, "-c", program, status=1).stderr
