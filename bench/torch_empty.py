"""Times torch.empty on CUDA, with its free, under warmalloc and under PyTorch's own allocator.

    [tests/standin/run] python bench/torch_empty.py

One process serves each allocator. They take turns at short rounds, so that both meet the same noise, and each
figure is the fastest round.
"""

import argparse
import multiprocessing
import time
from multiprocessing.connection import Connection

MIB = 1 << 20
CALLS_PER_ROUND = 2048
# The sizes that are live together.
CASES = {
    "one small block": [4096],
    "one large block": [64 * MIB],
    "256 blocks, mixed": [(index % 16 + 1) * (MIB if index % 3 else 1000) for index in range(256)],
}


def serve(pipe: Connection, with_warmalloc: bool) -> None:
    import torch

    if with_warmalloc:
        import warmalloc.torch

        warmalloc.torch.install()
    device = torch.device("cuda", 0)
    while sizes := pipe.recv():
        repeats = CALLS_PER_ROUND // len(sizes)
        start = time.thread_time_ns()
        for _ in range(repeats):
            tensors = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
            del tensors
        pipe.send((time.thread_time_ns() - start) / (repeats * len(sizes)))


def time_round(pipe: Connection, sizes: list[int]) -> float:
    pipe.send(sizes)
    return float(pipe.recv())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200, help="for each case and allocator (default: 200)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    context = multiprocessing.get_context("spawn")
    pipes = []
    for with_warmalloc in (False, True):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, with_warmalloc), daemon=True).start()
        theirs.close()
        pipes.append(ours)

    print(f"{'ns per torch.empty':20}{'native':>10}{'warmalloc':>11}{'ratio':>8}")
    for name, sizes in CASES.items():
        times = [[time_round(pipe, sizes) for pipe in pipes] for _ in range(rounds)]
        native, warm = map(min, zip(*times, strict=True))
        print(f"{name:20}{native:10.0f}{warm:11.0f}{warm / native:8.3f}")
    for pipe in pipes:
        pipe.send(None)


if __name__ == "__main__":
    main()
