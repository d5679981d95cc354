"""A trainer and a generator take turns on a GPU that is too small for both, as in reinforcement learning.

    warmalloc run python examples/serving/take_turns.py

Each sleeps while the other works. The new weights go from one to the other by sharing, and never through the host.
"""

import hashlib
from multiprocessing.queues import Queue
from typing import Any

import torch

import warmalloc

ROUNDS = 3
LAYERS = 4
WIDTH = 1024
PART_OF_DEVICE = 0.6  # For the optimizer's state, and again for the cache.


def new_weights() -> list[torch.Tensor]:
    with warmalloc.tag("weights"):
        return [torch.empty(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS)]


def most_of_the_device() -> torch.Tensor:
    return torch.empty(int(PART_OF_DEVICE * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")


def digest(tensors: list[torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest()[:16]


def generate(orders: "Queue[Any]", replies: "Queue[Any]") -> None:
    weights = new_weights()
    with warmalloc.tag("kv_cache", keep_contents=False):
        cache = most_of_the_device()
    warmalloc.sleep()
    replies.put("asleep")

    while (shared := orders.get()) is not None:
        warmalloc.wake(["weights"])
        for index, ours in enumerate(weights):
            ours.copy_(shared[index])
        del shared  # This closes them, so that their owner can put them to sleep.
        try:
            warmalloc.wake(["kv_cache"])
            replies.put("fits")
        except warmalloc.OutOfMemoryError:  # Nothing has changed, and it can be tried again.
            replies.put("does not fit")

        orders.get()  # The trainer is asleep.
        warmalloc.wake(["kv_cache"])
        cache[:1024].zero_()  # Generate here.
        result = digest(weights)
        warmalloc.sleep()
        replies.put(result)


def train() -> None:
    context = torch.multiprocessing.get_context("spawn")
    orders, replies = context.Queue(), context.Queue()
    generator = context.Process(target=generate, args=(orders, replies), daemon=True)
    generator.start()

    def reply() -> Any:
        return replies.get(timeout=300)

    reply()
    weights = new_weights()
    with warmalloc.tag("optimizer"):
        state = most_of_the_device()
    moments = state[-1024:].copy_(torch.randint(256, (1024,), dtype=torch.uint8))
    moments_at_first = digest([moments])

    for number in range(1, ROUNDS + 1):
        updates = [torch.randn(WIDTH, WIDTH) for _ in weights]  # Train here.
        for layer, update in zip(weights, updates, strict=True):
            layer.copy_(update)

        orders.put(weights)
        print(f"round {number}: beside the trainer, the cache {reply()}")
        report = warmalloc.sleep()
        print(
            f"round {number}: the trainer released {report.released >> 20} MiB, and holds {warmalloc.reserved()} bytes"
        )
        orders.put("your turn")
        received = reply()
        warmalloc.wake()

        if received != digest(updates) or digest(weights) != received or digest([moments]) != moments_at_first:
            raise SystemExit(f"round {number}: bytes were lost")
        print(f"round {number}: both have the weights {received}")

    orders.put(None)
    generator.join()


if __name__ == "__main__":
    train()
