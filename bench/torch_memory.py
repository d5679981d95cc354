"""Trains models of fixed shapes on the stand-in runtime, and prints the driver's peak against PyTorch's allocated one.

    tests/standin/run python -m warmalloc run -q bench/torch_memory.py [NAME...]
    [PYTORCH_ALLOC_CONF=expandable_segments:True] tests/standin/run python bench/torch_memory.py [NAME...]

It needs transformers and peft. Each model trains for ten steps in a process of its own, with bf16 autocast.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import peft
import torch
import transformers as hf
import transformers.masking_utils
from torch_jobs import main

STEPS = 10

Batch = dict[str, torch.Tensor]


def tokens(count: int, length: int, target_length: int | None = None) -> Batch:
    lengths = {"input_ids": length, "labels": target_length or length}
    return {name: torch.ones(count, columns, dtype=torch.long) for name, columns in lengths.items()}


def images(count: int) -> Batch:
    return {"pixel_values": torch.empty(count, 3, 224, 224), "labels": torch.ones(count, dtype=torch.long)}


def gpt2_medium() -> torch.nn.Module:
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=1024, n_layer=24, n_head=16, use_cache=False))


def bert_large() -> torch.nn.Module:
    shape = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    return hf.BertForMaskedLM(hf.BertConfig(**shape))


def t5_base() -> torch.nn.Module:
    shape = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
    return hf.T5ForConditionalGeneration(hf.T5Config(**shape, decoder_start_token_id=0, use_cache=False))


def vit_base() -> torch.nn.Module:
    return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000))


def resnet50() -> torch.nn.Module:
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))


def checkpointed_llama(dtype: torch.dtype, **shape: int) -> torch.nn.Module:
    model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**shape, use_cache=False), dtype=dtype)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return model


def llama_1b() -> torch.nn.Module:
    widths = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    return checkpointed_llama(torch.float32, **widths, num_hidden_layers=16, tie_word_embeddings=True)


def llama_7b_lora() -> torch.nn.Module:
    adapters = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules=[f"{part}_proj" for part in "qkvo"])
    return peft.get_peft_model(checkpointed_llama(torch.bfloat16), adapters)


@dataclass(frozen=True)
class Job:
    model: Callable[[], torch.nn.Module]
    batch: Callable[[], Batch]
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW
    micro_batches: int = 1


fused_adamw = partial(torch.optim.AdamW, fused=True)

JOBS = {
    "gpt2_medium_adamw": Job(gpt2_medium, partial(tokens, 8, 1024)),
    "gpt2_medium_accumulate4": Job(gpt2_medium, partial(tokens, 4, 1024), micro_batches=4),
    "bert_large_mlm": Job(bert_large, partial(tokens, 32, 512)),
    "t5_base": Job(t5_base, partial(tokens, 32, 512, 128)),
    "vit_base": Job(vit_base, partial(images, 256)),
    "resnet50": Job(resnet50, partial(images, 256), partial(torch.optim.SGD, momentum=0.9, weight_decay=1e-4)),
    "llama_1b_checkpointed": Job(llama_1b, partial(tokens, 4, 2048), fused_adamw),
    "llama_7b_lora": Job(llama_7b_lora, partial(tokens, 4, 2048), fused_adamw),
}


def train(job: Job) -> Iterator[None]:
    with torch.device("cuda"):
        model = job.model().train()
    optimizer = job.optimizer([weight for weight in model.parameters() if weight.requires_grad])
    batch = job.batch()

    def loss() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return model(**{name: tensor.cuda() for name, tensor in batch.items()}).loss / job.micro_batches

    for _ in range(STEPS):
        for _ in range(job.micro_batches):
            loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield


if __name__ == "__main__":
    # transformers asks the device whether sequences are packed together, and would take its zeros for a yes.
    transformers.masking_utils.find_packed_sequence_indices = lambda _: None
    sys.exit(main(__doc__, {name: partial(train, job) for name, job in JOBS.items()}))
