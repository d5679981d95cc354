"""Trains with DDP and both FSDPs, a device for each rank, and writes what each rank saw into a folder."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import warmalloc


def fsdp1(model):
    return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({torch.nn.TransformerEncoderLayer}))


def fsdp2(model):
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cuda")  # A mesh of its own would use NCCL.
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(wrap):
    layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True, device="cuda")
    model = wrap(torch.nn.TransformerEncoder(layer, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    steps = []
    for _ in range(6):
        torch.cuda.reset_accumulated_memory_stats()
        model(torch.ones(8, 128, 256, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append([torch.cuda.memory_stats()["allocation.all.allocated"], torch.cuda.memory_allocated()])
    return steps


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.cuda.set_device(rank)
report = {wrap.__name__: train(wrap) for wrap in (torch.nn.parallel.DistributedDataParallel, fsdp1, fsdp2)}
report = {"steps": report, "devices": warmalloc.active_devices(), "requests": warmalloc.stats(rank).allocations}
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(report))
dist.barrier()
dist.destroy_process_group()
time.sleep(1)  # See the end of worker.py.
