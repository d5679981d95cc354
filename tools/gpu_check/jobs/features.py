"""Checks one feature through PyTorch: features NAME [--standin].

Bytes travel by copies where they can, so that a stand-in runtime checks them too.
"""

import json
import os
import sys
import time
from typing import Any

import torch

import warmalloc
import warmalloc.torch
from gpu_check.results import FAILED, NOT_CHECKED, PASSED

MIB = 1 << 20
BLOCK = 32 * MIB
STALL_CYCLES = 400_000_000  # About a fifth of a second.
SECONDS_FOR_A_PEER = 120
IS_STANDIN = "--standin" in sys.argv


def report(name: str, holds: bool | None, detail: str = "", *, needs_gpu: bool = False) -> None:
    verdict = NOT_CHECKED if holds is None else PASSED if holds or (needs_gpu and IS_STANDIN) else FAILED
    record = {"kind": "check", "name": name, "verdict": verdict, "detail": detail, "needs_gpu": needs_gpu}
    print(json.dumps(record), flush=True)


def noise(seed: int, size: int = BLOCK) -> Any:
    return torch.empty(size // 8, dtype=torch.int64).random_(generator=torch.Generator().manual_seed(seed))


def holds(tensor: Any, expected: Any) -> bool:
    return bool(torch.equal(tensor.cpu(), expected))


def stream_waits() -> None:
    """One stream stalls before it reads a block. The block is freed, and another stream overwrites what it is given."""
    reader, writer = torch.cuda.Stream(), torch.cuda.Stream()
    old, new = noise(1), noise(2)
    source, seen = new.cuda(), old.cuda()
    intact, reused, host_went_on = True, 0, True
    for _ in range(4):
        with torch.cuda.stream(reader):
            block = old.cuda()
            torch.cuda.synchronize()
            torch.cuda._sleep(STALL_CYCLES)
            seen.copy_(block)
        address = block.data_ptr()
        del block
        with torch.cuda.stream(writer):
            taken = torch.empty_like(source)
            if abs(taken.data_ptr() - address) < BLOCK:
                reused += 1
                host_went_on &= not reader.query()
            taken.copy_(source)
        torch.cuda.synchronize()
        intact &= holds(seen, old) and holds(taken, new)
        del taken
    report("the second stream gets the first one's memory", reused > 0, f"in {reused} of 4 rounds")
    report("the first stream still reads its own bytes", intact, needs_gpu=True)
    report("the host does not wait", host_went_on if reused else None, needs_gpu=True)


def graph_pools() -> None:
    """Eight graphs share a pool, the smallest captured first. Each passes its input through three temporaries."""
    sizes = [BLOCK // 8 * part // 4 for part in range(1, 9)]
    source = torch.empty(sizes[-1], dtype=torch.int64, device="cuda")
    copied, computed = torch.empty_like(source), torch.empty_like(source)
    torch.bitwise_not(source, out=computed)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in sizes]
    for size, graph in zip(sizes, graphs, strict=True):
        with torch.cuda.graph(graph, pool=pool):
            first = source[:size].clone()
            second = first.clone()
            third = second.bitwise_not()
            copied[:size].copy_(second)
            computed[:size].copy_(third)
            del first, second, third
    ratio = (torch.cuda.memory_reserved() - before) / (3 * source.nbytes)
    report("the pool holds about what the largest graph needs", ratio < 1.25, f"{ratio:.2f} times")

    copies_hold = kernels_hold = True
    for seed, (size, graph) in enumerate(zip(sizes, graphs, strict=True)):
        data = noise(seed, source.nbytes)
        torch.cuda.empty_cache()
        bystander = data.cuda()
        source.copy_(data)
        graph.replay()
        copies_hold &= holds(copied[:size], data[:size]) and holds(bystander, data)
        kernels_hold &= holds(computed[:size], ~data[:size])
    report("each graph's copies arrive, and other blocks keep their bytes", copies_hold)
    report("each graph's kernels give the right bytes", kernels_hold, needs_gpu=True)


def sleep() -> None:
    data = [noise(seed) for seed in range(8)]
    weights = [block.cuda() for block in data]
    with warmalloc.tag("kv_cache", keep_contents=False):
        cache = torch.empty(32 * BLOCK // 8, dtype=torch.int64, device="cuda")
    copied, computed = cache.view(32, -1)[0], cache.view(32, -1)[31]
    torch.bitwise_not(weights[1], out=computed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        copied.copy_(weights[0].clone())
        computed.copy_(~weights[1])
    graph.replay()
    torch.cuda.synchronize()

    size, free, start = cache.nbytes + len(weights) * BLOCK, torch.cuda.mem_get_info()[0], time.perf_counter()
    warmalloc.sleep()
    released = torch.cuda.mem_get_info()[0] - free
    warmalloc.wake()
    seconds = time.perf_counter() - start
    report("the driver gets the memory back", released > 0.95 * size, f"{released // MIB} of {size // MIB} MiB")
    report("the weights keep their bytes", all(map(holds, weights, data)))
    graph.replay()
    report("a graph's copies arrive after the wake", holds(copied, data[0]))
    report("its kernels give the right bytes", holds(computed, ~data[1]), f"asleep for {seconds:.3f} s", needs_gpu=True)


def receive(inbox: Any, outbox: Any) -> None:
    warmalloc.torch.install()
    large, small = inbox.get(timeout=SECONDS_FOR_A_PEER)
    arrived = holds(large, noise(1)) and holds(small, noise(2, 4096))
    large.copy_(noise(3))
    small.bitwise_not_()
    torch.cuda.synchronize()
    del large, small
    outbox.put(arrived)


def sharing() -> None:
    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    peer = context.Process(target=receive, args=(inbox, outbox), daemon=True)
    peer.start()
    large, small = noise(1).cuda(), noise(2, 4096).cuda()
    inbox.put((large, small))
    report("the other process reads the tensors' bytes", outbox.get(timeout=SECONDS_FOR_A_PEER))
    peer.join()
    torch.cuda.empty_cache()
    report("it exits without an error", peer.exitcode == 0, f"status {peer.exitcode}")
    report("what it copied into a tensor is seen here", holds(large, noise(3)))
    report("what its kernel wrote is seen here", holds(small, ~noise(2, 4096)), needs_gpu=True)


if __name__ == "__main__":
    if sys.argv[1] == "stream-waits":
        os.environ["FLAGS_warmalloc_stream_waits"] = "always"  # noqa: SIM112
    warmalloc.torch.install()
    {"stream-waits": stream_waits, "graph-pools": graph_pools, "sleep": sleep, "sharing": sharing}[sys.argv[1]]()
