"""Times PyTorch on the Llama of the benchmarks, on one GPU.

usage: peer.py OUR_FIGURES_AS_JSON FILE_FOR_FIGURES

It does the same work as shard8: FP32 weights and gradients, BF16 or FP8 products, accumulation
over microbatches, clipping and AdamW. The blocks and the loss are compiled, and AdamW is fused.
"""

from __future__ import annotations

import gc
import importlib.util
import json
import math
import statistics
import sys
import time
from typing import Any

CANNOT_RUN = 77

if importlib.util.find_spec("torch") is None:
    print(f"{sys.executable} has no PyTorch")
    sys.exit(CANNOT_RUN)

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

WARM_UP_STEPS = 2
TIMED_STEPS = 5


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        self.head_dim = config["head_dim"]
        query = config["num_attention_heads"] * self.head_dim
        key = config["num_key_value_heads"] * self.head_dim
        self.sizes = [query, key, key]
        self.attention_norm = nn.RMSNorm(hidden, config["rms_norm_eps"])
        self.qkv = nn.Linear(hidden, sum(self.sizes), bias=False)
        self.out = nn.Linear(query, hidden, bias=False)
        self.mlp_norm = nn.RMSNorm(hidden, config["rms_norm_eps"])
        self.gate_and_up = nn.Linear(hidden, 2 * inner, bias=False)
        self.down = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rotated(heads: torch.Tensor) -> torch.Tensor:
            low, high = heads.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(heads.dtype)

        query, key, value = (
            part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x.float())).split(self.sizes, -1)
        )
        mixed = functional.scaled_dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x.float())).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Head(nn.Module):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.logits = nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)

    def forward(self, x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.logits(self.norm(x.float()))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Llama(nn.Module):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any], seq_len: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.blocks = nn.ModuleList(Block(config) for _ in range(config["num_hidden_layers"]))
        self.head = Head(config)
        nn.init.normal_(self.embedding.weight, std=0.02)
        if config["tie_word_embeddings"]:
            self.head.logits.weight = self.embedding.weight
        exponents = torch.arange(0, config["head_dim"], 2) / config["head_dim"]
        angles = torch.outer(torch.arange(seq_len), config["rope_theta"] ** -exponents)
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens[:, :-1]).bfloat16()
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(x, tokens[:, 1:])


def tokens_per_second(work: dict[str, Any], size: int, precision: str, device: str) -> float:
    shape = (work["microbatches"] * work["microbatch_size"] // size, size, work["seq_len"] + 1)
    with torch.device(device):
        llama = Llama(work["config"], work["seq_len"])
        batch = torch.randint(work["config"]["vocab_size"], shape)
    parameters = sum(weight.numel() for weight in llama.parameters())
    if parameters != work["parameters"]:
        sys.exit(f"this Llama has {parameters} parameters, and shard8's {work['parameters']}")
    if precision == "fp8":
        from torchao import float8

        config = float8.Float8LinearConfig(emulate=device == "cpu")
        float8.convert_to_float8_training(llama.blocks, config=config)
    for module in [*llama.blocks, llama.head]:
        module.compile()
    adamw = torch.optim.AdamW(llama.parameters(), lr=1e-4, betas=(0.9, 0.95), fused=True)
    ends = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        for tokens in batch:
            with torch.autocast(device, torch.bfloat16):
                loss = llama(tokens) / len(batch)
            loss.backward()
        norm = nn.utils.clip_grad_norm_(llama.parameters(), 1)
        adamw.step()
        adamw.zero_grad()
        # Like shard8, a step waits once for the GPU.
        if not math.isfinite(norm.item()):
            sys.exit(f"PyTorch's gradients are not finite in {precision}")
        ends.append(time.perf_counter())
    seconds = statistics.median(ends[-i] - ends[-i - 1] for i in range(1, TIMED_STEPS + 1))
    return float(batch[..., 1:].numel() / seconds)


def largest_fit(work: dict[str, Any], precision: str, device: str) -> tuple[float, int]:
    """Returns tokens/s and the microbatch's size. A smaller one makes up the same step."""
    size = work["microbatch_size"]
    while True:
        try:
            return tokens_per_second(work, size, precision, device), size
        except torch.OutOfMemoryError:
            if size == 1:
                raise
        size //= 2
        gc.collect()
        torch.cuda.empty_cache()


def compare(ours: dict[str, Any], path: str, device: str) -> None:
    def record(figures: dict[str, Any]) -> None:
        with open(path, "a") as file:
            print(json.dumps(figures), file=file)

    record({"pytorch": torch.__version__})
    for precision in ("bf16", "fp8"):
        if precision == "fp8" and importlib.util.find_spec("torchao") is None:
            print("There is no torchao, so PyTorch was not timed in FP8.")
            break
        theirs, size = largest_fit(ours["llama"], precision, device)
        figures = {f"{precision}_tokens_per_s": theirs, f"{precision}_microbatch_size": size}
        print(
            f"PyTorch {torch.__version__} in {precision}: {theirs:.0f} tokens/s, "
            f"with {size} sequences in a microbatch"
        )
        for own in dict.fromkeys([precision, "fp8"]):
            if (rate := ours.get(f"llama_{own}_tokens_per_s")) is not None:
                figures[f"our_{own}_over_{precision}"] = rate / theirs
                print(f"  shard8 in {own} is {rate / theirs:.2f} times as fast")
        record(figures)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print(f"PyTorch {torch.__version__} sees no GPU")
        sys.exit(CANNOT_RUN)
    compare(json.loads(sys.argv[1]), sys.argv[2], "cuda")
