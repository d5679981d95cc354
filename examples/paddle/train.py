"""Trains a transformer with Paddle's CPU wheel, and prints the exact losses and warmalloc's figures as JSON.

python examples/paddle/train.py                                    # Paddle's own allocator
tests/standin/run python examples/paddle/train.py --warmalloc      # The same losses, bit for bit
"""

import argparse
import ctypes
import dataclasses
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import paddle

import warmalloc

WORDS, WIDTH, BATCH = 512, 128, 16
LENGTHS = [40, 72, 104, 136, *[168] * 12]  # Changing shapes move pages, and then a fixed one gets a plan.


def load_extension(source: Path) -> ctypes.CDLL:
    """Compiles C++ against Paddle's wheel and warmalloc's."""
    root = Path(paddle.__file__).parent
    warmalloc.active_devices()  # Loads libwarmalloc, so that the extension finds it, like Paddle's libraries.
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/{source.stem}.so"
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", str(source), "-o", library]
        command += [f"-I{warmalloc.include_dir()}", f"-L{warmalloc.library_dir()}", "-lwarmalloc"]
        command += [f"-isystem{root}/include", f"-L{root}/libs", "-lphi_core", "-lcommon"]
        subprocess.run(command, check=True)
        return ctypes.CDLL(library)


def train() -> Iterator[float]:
    """Yields each step's loss."""
    paddle.seed(0)
    layer = paddle.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0)
    model = paddle.nn.Sequential(
        paddle.nn.Embedding(WORDS, WIDTH), paddle.nn.TransformerEncoder(layer, 2), paddle.nn.Linear(WIDTH, WORDS)
    )
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    for length in LENGTHS:
        words = paddle.randint(0, WORDS, [BATCH, length])
        loss = paddle.nn.functional.cross_entropy(model(words), words)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        yield loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--warmalloc", action="store_true", help="use warmalloc; needs the stand-in runtime")
    if parser.parse_args().warmalloc:
        if not hasattr(ctypes.CDLL(None), "nullgpu_ledger"):
            parser.error("the CPU cannot use a GPU's memory: start this under tests/standin/run")
        load_extension(Path(__file__).with_name("cpu_place.cc")).use_warmalloc()
    print(json.dumps({"losses": list(train()), "stats": dataclasses.asdict(warmalloc.stats())}))
