"""Runs jobs with several streams on the stand-in runtime, and prints the driver's peak and its calls.

    tests/standin/run python -m warmalloc run -q bench/torch_streams.py [NAME...]
    [PYTORCH_ALLOC_CONF=expandable_segments:True] tests/standin/run python bench/torch_streams.py [NAME...]

The GPU lags: it finishes work only when the host waits, which a training job does once a step, to read its loss.
Each job is one rank of several, whose collectives do nothing. LAYERS sets the depth of the model (default 24).
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch_jobs import main, standin

LAYERS = int(os.environ.get("LAYERS", "24"))
WIDTH, LENGTH, BATCH = 2048, 1024, 4
STEPS = 10
FOR_EVER = 10**9
# A wait with a timeout polls, and would otherwise find every stream stuck.
os.environ.setdefault("NULLGPU_POLLS_TO_WAIT", "2000")


def transformer() -> torch.nn.Sequential:
    layer = partial(torch.nn.TransformerEncoderLayer, WIDTH, 16, 4 * WIDTH, batch_first=True, device="cuda")
    return torch.nn.Sequential(*(layer() for _ in range(LAYERS)))


def activations(count: int = BATCH) -> torch.Tensor:
    return torch.empty(count, LENGTH, WIDTH, device="cuda")


def train(model: torch.nn.Module, find_gradients: Callable[[], object]) -> Iterator[None]:
    standin.nullgpu_set_lag(FOR_EVER)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(STEPS):
        find_gradients()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.current_stream().synchronize()
        yield


def fsdp1() -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    layers = ModuleWrapPolicy({torch.nn.TransformerEncoderLayer})
    model = fsdp.FullyShardedDataParallel(transformer(), auto_wrap_policy=layers, device_id=0)
    return train(model, lambda: model(activations()).sum().backward())


def fsdp2() -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    model, mesh = transformer(), dist.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    for module in (*model, model):
        fsdp.fully_shard(module, mesh=mesh)
    return train(model, lambda: model(activations()).sum().backward())


def pipeline_1f1b() -> Iterator[None]:
    """The second stage of four, with eight micro-batches."""
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    model, shape = transformer(), torch.empty(1, LENGTH, WIDTH, device="meta", requires_grad=True)
    stage = pipelining.PipelineStage(model, 1, 4, torch.device("cuda", 0), input_args=shape, output_args=shape)
    return train(model, pipelining.Schedule1F1B(stage, 8, loss_fn=torch.nn.functional.mse_loss).step)


def offloading() -> Iterator[None]:
    """A side stream copies saved activations to the host and back, and record_stream guards them."""
    model, compute, copies = transformer(), torch.cuda.current_stream(), torch.cuda.Stream()
    host = torch.empty(activations().numel() * 4, pin_memory=True)  # Nothing is really copied, so one buffer will do.

    def offload(tensor: torch.Tensor) -> torch.Tensor:
        is_weight = any(isinstance(it, torch.nn.Parameter) for it in (tensor, tensor._base))
        if is_weight or tensor.dtype != host.dtype:
            return tensor
        copies.wait_stream(compute)
        tensor.record_stream(copies)
        with torch.cuda.stream(copies):
            return host[: tensor.numel()].view(tensor.shape).copy_(tensor, non_blocking=True)

    def fetch(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda or tensor.dtype != host.dtype:
            return tensor
        with torch.cuda.stream(copies):
            fetched = tensor.to("cuda", non_blocking=True)
        compute.wait_stream(copies)
        fetched.record_stream(compute)
        return fetched

    def find_gradients() -> None:
        with torch.autograd.graph.saved_tensors_hooks(offload, fetch):
            loss = model(activations()).sum()
        loss.backward()

    return train(model, find_gradients)


@torch.no_grad()
def fresh_stream_per_call() -> Iterator[None]:
    """Inference on a GPU that keeps up. PyTorch has 32 streams to hand out, and keeps a cuBLAS workspace for each."""
    model = transformer()
    for _ in range(80):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            model(activations(32))
        stream.synchronize()
        yield


if __name__ == "__main__":
    jobs = (fsdp1, fsdp2, pipeline_1f1b, offloading, fresh_stream_per_call)
    sys.exit(main(__doc__, {job.__name__: job for job in jobs}))
