"""Prints a JSON pair for each thing seen in a spawned child, which may be left in a poor state."""

import contextlib
import json

import torch

import warmalloc


def report(name, value):
    print(json.dumps([name, value]), flush=True)


def child(_rank):
    _tensor = torch.ones(1, device="cuda")
    backend, allocated = torch.cuda.get_allocator_backend(), torch.cuda.memory_allocated()
    report("child", {"backend": backend, "allocated": allocated, "limit": warmalloc.stats().limit})

    loader = torch.utils.data.DataLoader(range(8), 2, num_workers=1, pin_memory=True, multiprocessing_context="fork")
    report("batches", len([batch.cuda(non_blocking=True) for batch in loader]))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for illegal in (stream.synchronize, graph.capture_end):
            with contextlib.suppress(RuntimeError):
                illegal()
                raise AssertionError("the capture did not fail")
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    report("after a failed capture", torch.cuda.memory_reserved())


if __name__ == "__main__":
    report("parent", [torch.cuda.get_allocator_backend(), torch.cuda.is_initialized(), warmalloc.active_devices()])
    torch.multiprocessing.spawn(child)
