"""The training jobs. Each is a generator that runs one step, and gives its loss, each time that it is resumed."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 16384
HEAD_WIDTH = 64
LENGTH = 1024

Steps = Iterator[Any]


@dataclass(frozen=True)
class Scale:
    layers: int
    width: int
    batch: int
    is_standin: bool


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Any, cache: list[Any] | None) -> Any:
        query, key, value = self.project(self.norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        if cache:
            key, value = torch.cat([cache[0], key], dim=2), torch.cat([cache[1], value], dim=2)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=not cache)
        if cache is not None:
            cache[:] = key, value
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Any, caches: list[list[Any]] | None = None) -> Any:
        x = self.embed(tokens)
        for index, block in enumerate(self.blocks):
            x = block(x, caches[index] if caches else None)
        return self.head(x)


def make_transformer(scale: Scale, layers: int | None = None) -> Any:
    with torch.device("cuda"):
        return Transformer(layers or scale.layers, scale.width)


def random_tokens(scale: Scale, length: int = LENGTH) -> Any:
    return torch.randint(VOCABULARY, (scale.batch, length + 1), device="cuda")


def text(batches: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
    return ((tokens[:, :-1], tokens[:, 1:]) for tokens in batches)


def fixed_text(scale: Scale) -> Iterator[tuple[Any, Any]]:
    return text(random_tokens(scale) for _ in itertools.count())


def train(model: Any, batches: Iterator[tuple[Any, Any]]) -> Steps:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for inputs, targets in batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def fixed_shapes(scale: Scale) -> Steps:
    return train(make_transformer(scale), fixed_text(scale))


def changing_shapes(scale: Scale) -> Steps:
    lengths = random.Random(0)
    batches = (random_tokens(scale, 8 * lengths.randint(16, LENGTH // 4)) for _ in itertools.count())
    return train(make_transformer(scale), text(batches))


def generation(scale: Scale) -> Steps:
    """A step reads a prompt and writes sixteen tokens, with a cache that grows by concatenation."""
    model, lengths = make_transformer(scale).bfloat16().requires_grad_(False), random.Random(0)
    while True:
        caches: list[list[Any]] = [[] for _ in model.blocks]
        tokens, score = random_tokens(scale, lengths.randint(LENGTH // 4, LENGTH)), 0
        for _ in range(16):
            best, tokens = model(tokens, caches)[:, -1:].max(dim=-1)
            score += best.float().mean()
        yield score


def empty_cache(scale: Scale) -> Steps:
    for loss in fixed_shapes(scale):
        torch.cuda.empty_cache()
        yield loss


def convolutional_network(scale: Scale) -> Any:
    widths = [3, *(scale.width // part for part in (16, 8, 4, 2))]
    stages = [
        layer
        for before, after in itertools.pairwise(widths)
        for stride, inputs in ((2, before), (1, after))
        for layer in (nn.Conv2d(inputs, after, 3, stride, padding=1), nn.GroupNorm(8, after), nn.ReLU())
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(widths[-1] * 14 * 14, 100)).cuda()


def random_images(scale: Scale) -> tuple[Any, Any]:
    count = 16 * scale.batch
    return torch.randn(count, 3, 224, 224, device="cuda"), torch.randint(100, (count,), device="cuda")


def side_stream(scale: Scale) -> Steps:
    """A loader makes each batch on a stream of its own, while the step before it runs."""

    def prefetched() -> Iterator[tuple[Any, Any]]:
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        while True:
            with torch.cuda.stream(side):
                batch = random_images(scale)
            main.wait_stream(side)
            for tensor in batch:
                tensor.record_stream(main)
            yield batch

    return train(convolutional_network(scale), prefetched())


def cudnn_benchmark(scale: Scale) -> Steps:
    torch.backends.cudnn.benchmark = True
    return train(convolutional_network(scale), (random_images(scale) for _ in itertools.count()))


def nccl(scale: Scale) -> Steps:
    """NCCL does not run on a stand-in, where gloo takes its place."""
    backend = "gloo" if scale.is_standin else "nccl"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(make_transformer(scale), init_sync=False)
    for loss in train(model, fixed_text(scale)):
        gathered = torch.empty(1, device="cuda")
        torch.distributed.all_gather([gathered], loss.reshape(1))
        yield gathered[0]


def compiled(scale: Scale) -> Steps:
    """Triton does not run on a stand-in, where the graphs hold PyTorch's own kernels."""
    options = {"backend": "cudagraphs"} if scale.is_standin else {"mode": "reduce-overhead"}
    for loss in train(torch.compile(make_transformer(scale, layers=2), **options), fixed_text(scale)):
        yield loss
        torch.compiler.cudagraph_mark_step_begin()


WORKLOADS: dict[str, Callable[[Scale], Steps]] = {
    "fixed-shapes": fixed_shapes,
    "changing-shapes": changing_shapes,
    "generation": generation,
    "empty-cache": empty_cache,
    "side-stream": side_stream,
    "nccl": nccl,
    "cudnn-benchmark": cudnn_benchmark,
    "compile": compiled,
}
