"""Captures a transformer in CUDA graphs on the stand-in runtime, and prints the driver's peak.

    tests/standin/run python -m warmalloc run -q bench/torch_graphs.py [NAME...]
    [PYTORCH_ALLOC_CONF=expandable_segments:True] tests/standin/run python bench/torch_graphs.py [NAME...]

LAYERS sets the depth of the model (default 12).
"""

import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch_jobs import main

LAYERS = int(os.environ.get("LAYERS", "12"))
WIDTH = 1024
BATCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128)
LENGTHS = (256, 512, 1024)


def transformer() -> torch.nn.Sequential:
    layer = partial(torch.nn.TransformerEncoderLayer, WIDTH, 16, 4 * WIDTH, 0, batch_first=True, device="cuda")
    return torch.nn.Sequential(*(layer() for _ in range(LAYERS)))


@torch.no_grad()
def capture_each(batches: Sequence[int]) -> Iterator[None]:
    """As a server starts: a graph for each batch size, all in one pool, each with an output that it keeps."""
    model, pool, stream = transformer(), torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    inputs = torch.empty(max(batches), 512, WIDTH, device="cuda")
    with torch.cuda.stream(stream):
        model(inputs[:1])
    graphs = []
    for batch in batches:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, stream):
            graphs.append((graph, model(inputs[:batch])))
        yield
    for graph, _ in graphs:
        graph.replay()
    yield


def graph_trees() -> Iterator[None]:
    """Training over three lengths. The stand-in runs no Triton, and this backend makes the same trees without it."""
    model = transformer()
    compiled = torch.compile(model, backend="cudagraphs", dynamic=False)
    for length in LENGTHS * 4:
        torch.compiler.cudagraph_mark_step_begin()
        compiled(torch.empty(16, length, WIDTH, device="cuda")).sum().backward()
        model.zero_grad()
        yield
    if not any(segment["segment_pool_id"] != (0, 0) for segment in torch.cuda.memory_snapshot()):
        sys.exit("torch.compile captured nothing")


if __name__ == "__main__":
    jobs = {
        "smallest_first": partial(capture_each, BATCHES),
        "largest_first": partial(capture_each, BATCHES[::-1]),
        "graph_trees": graph_trees,
    }
    sys.exit(main(__doc__, jobs))
