"""The summary of `warmalloc run`, with the real PyTorch."""

import re

from torch_support import python

TWO_GRAPHS = """
import torch
graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
for graph in graphs:
    with torch.cuda.graph(graph):
        torch.ones(256 << 20, dtype=torch.uint8, device="cuda")
"""


def test_the_idle_memory_of_graph_pools_is_reserved_and_not_allocated(tmp_path):
    (tmp_path / "graphs.py").write_text(TWO_GRAPHS)
    summary = python("-m", "warmalloc", "run", tmp_path / "graphs.py").stderr
    allocated, reserved = map(float, re.search(r"peak allocated (\S+) MiB, peak reserved (\S+) MiB", summary).groups())
    assert 256 <= allocated < 257
    assert reserved >= 512
