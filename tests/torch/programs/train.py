"""Trains a transformer and a convolutional network, and prints what PyTorch and the stand-in saw. Exits with 3."""

import ctypes
import json
import sys

import torch
import transformers

STEPS = 16


def gpt2():
    config = transformers.GPT2Config(n_layer=4, use_cache=False)
    tokens = torch.zeros(4, 512, dtype=torch.long)
    batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}
    return transformers.GPT2LMHeadModel(config), batch


def resnet():
    config = transformers.ResNetConfig(depths=[1, 1, 2, 1], num_labels=100)
    batch = {"pixel_values": torch.zeros(256, 3, 224, 224), "labels": torch.zeros(256, dtype=torch.long)}
    return transformers.ResNetForImageClassification(config), batch


def ledger():
    standin = ctypes.CDLL(None)
    standin.nullgpu_ledger.restype = ctypes.c_char_p
    return json.loads(standin.nullgpu_ledger())


def memory_calls():
    return sum(
        count for name, count in ledger()["calls"].items() if name.startswith(("cuMem", "cudaMalloc", "cudaFree"))
    )


def train(make):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    ctypes.CDLL(None).nullgpu_reset_peak()
    with torch.device("cuda"):
        model, batch = make()
    optimizer = torch.optim.AdamW(model.train().parameters())
    calls = []
    for _ in range(STEPS):
        before = memory_calls()
        with torch.autocast("cuda", torch.bfloat16):
            model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        calls.append(memory_calls() - before)
    return torch.cuda.memory_stats() | {"driver_peak": ledger()["peak_bytes"], "calls_by_step": calls}


torch.cuda.init()
print(json.dumps({"backend": torch.cuda.get_allocator_backend(), "gpt2": train(gpt2), "resnet": train(resnet)}))
sys.exit(3)
