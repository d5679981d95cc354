"""Prints which allocator a spawned child has."""

import torch


def child(_rank):
    _tensor = torch.ones(1, device="cuda")
    print(torch.cuda.get_allocator_backend(), torch.cuda.memory_allocated())


if __name__ == "__main__":
    torch.multiprocessing.spawn(child)
