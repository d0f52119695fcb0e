"""Remakes tests/train/parity/even/recipes.json and mixes.json: that Llama's first steps by recipe.

    PYTHONPATH=tests/fp8 tools/env --name=pytorch python tests/train/make_recipe_fixture.py

It emulates the rules of docs/fp8.md and docs/fp4.md in PyTorch, on one rank. Tensors are FP32, and
are rounded wherever the trainer stores BF16, FP8 or FP4.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from make_fp4_fixture import cast_fp4
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import cross_entropy, rms_norm, silu

FOLDER = Path(__file__).parent / "parity"
STEPS = 3
# Each is an --fp8_config. The last mixes recipes and options, which differ between the blocks.
CONFIGS: list[dict[str, Any]] = [
    *({"recipe": name} for name in ("delayed", "current", "rowwise", "blockwise", "mxfp8")),
    {
        "layers": [
            {"match": "0.self_attn.k", "precision": "bf16"},
            {"match": "0.self_attn.v", "margin": 2},
            {"match": "1.self_attn.[kv]", "recipe": "blockwise"},
            {"match": "gate", "recipe": "rowwise"},
            {"match": "1.mlp.up", "recipe": "mxfp8", "emulate": True},
        ]
    },
]
# FP4, products in BF16, and phases. In FP4 one value that rounds the other way can move a whole
# step, and through AdamW all later ones. So each step here is one sequence, and learns nothing.
MIX_STEPS = 9
MIXES: list[dict[str, Any]] = [
    {"recipe": "nvfp4", "stochastic_rounding": False},
    {"recipe": "mxfp4", "scale_rounding": "even"},
    {"recipe": "nvfp4", "stochastic_rounding": False, "forward": "bf16"},
    {
        "recipe": "mxfp4",
        "input_gradient": "bf16",
        "layers": [{"last_blocks": 1, "weight_gradient": "bf16"}],
    },
    {
        "precision": "bf16",
        "phases": [
            {"from_step": 4, "precision": "fp8", "recipe": "mxfp4"},
            {"from_step": 7, "layers": [{"first_blocks": 1, "match": "mlp", "precision": "bf16"}]},
        ],
    },
]


def bf16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def round_value(x: Tensor) -> Tensor:
    return bf16(x.detach()) + (x - x.detach())


def round_gradient(x: Tensor) -> Tensor:
    x.register_hook(bf16)
    return x


def stored(x: Tensor) -> Tensor:
    return round_gradient(round_value(x))


class Layer:
    """The casts of one linear layer's three slots."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name = name
        self.phases = {phase["from_step"]: phase for phase in config.get("phases", [])}
        self.settings: dict[str, Any] = {"recipe": "delayed", "margin": 0, "precision": "fp8"}
        self.change(config)
        self.seen: dict[str, list[Tensor]] = defaultdict(list)
        self.history: dict[str, Tensor] = {}

    def change(self, config: dict[str, Any]) -> None:
        self.settings |= config
        # The model has two blocks.
        ends = {"first_blocks": "layers.0.", "last_blocks": "layers.1."}
        for rule in config.get("layers", []):
            in_blocks = all(part in self.name for key, part in ends.items() if key in rule)
            if in_blocks and re.search(rule.get("match", ""), self.name):
                self.settings |= rule
        narrow = self.settings["precision"] == "fp8" and self.name != "lm_head.weight"
        self.recipe = self.settings["recipe"] if narrow else "bf16"
        self.margin = self.settings["margin"]

    def product(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        """One of the layer's three, which sums along the rows of both."""
        if self.settings.get(name) == "bf16":
            return bf16(a) @ bf16(b).T
        over_tokens = name == "weight_gradient"
        if self.recipe in ("nvfp4", "mxfp4"):
            left = cast_fp4(bf16(a), self.settings, False, over_tokens)
            return left @ cast_fp4(bf16(b), self.settings, not over_tokens, over_tokens).T
        left = self.cast("input" if name == "forward" else "grad_output", a)
        return left @ self.cast("input" if over_tokens else "weight", b).T

    def end_step(self, step: int) -> None:
        self.change(self.phases.get(step + 1, {}))
        self.history = {slot: torch.stack(amaxes).max() for slot, amaxes in self.seen.items()}

    def cast(self, slot: str, x: Tensor) -> Tensor:
        """The values that a product sees when it sums along the rows of `x`."""
        if self.recipe in ("bf16", "rowwise", "mxfp8"):
            x = bf16(x)  # Their weights are gathered in BF16.
        if self.recipe == "bf16":
            return x
        per_tensor = self.recipe in ("delayed", "current")
        dtype = torch.float8_e5m2 if per_tensor and slot == "grad_output" else torch.float8_e4m3fn
        largest = torch.finfo(dtype).max
        amax = x.abs().max()
        self.seen[slot].append(amax)
        if self.recipe == "delayed":
            amax = self.history.get(slot, amax)
        elif self.recipe == "mxfp8":
            blocks = x.abs().split(32, dim=1)
            amax = torch.cat([block.amax(1, keepdim=True).expand_as(block) for block in blocks], 1)
        elif self.recipe == "rowwise" or (self.recipe == "blockwise" and slot != "weight"):
            amax = x.abs().amax(1, keepdim=True)  # No size here exceeds a block of 128.
        scale = torch.where(amax > 0, torch.tensor(largest * 2.0**-self.margin) / amax, 1.0)
        if not per_tensor:
            scale = torch.exp2(torch.frexp(scale).exponent - 1.0)
        return (x * scale).clamp(-largest, largest).to(dtype).float() / scale


class Linears(torch.autograd.Function):  # type: ignore[misc]
    """Layers that share an input. Each adds to the input's gradient in turn."""

    @staticmethod
    def forward(ctx: Any, layers: list[Layer], x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.layers = layers
        ctx.save_for_backward(x, *weights)
        return tuple(
            layer.product("forward", x, weight)
            for layer, weight in zip(layers, weights, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        dx = torch.zeros_like(x)
        dws = []
        for layer, weight, dy in zip(ctx.layers, weights, dys, strict=True):
            dx = bf16(dx + layer.product("input_gradient", dy, weight.T))
            dws.append(layer.product("weight_gradient", dy.T, x.T))
        return None, dx, *dws


class Llama:
    def __init__(self, fp8_config: dict[str, Any]) -> None:
        self.config = json.loads((FOLDER / "even/config.json").read_text())
        weights = load_file(FOLDER / "even/model.safetensors")
        self.weights = {name: weight.float().requires_grad_() for name, weight in weights.items()}
        self.layers = {name: Layer(name, fp8_config) for name in weights}

    def linears(self, x: Tensor, *names: str) -> Any:
        layers = [self.layers[f"{name}.weight"] for name in names]
        weights = [self.weights[f"{name}.weight"] for name in names]
        return Linears.apply(layers, stored(x), *weights)

    def norm(self, x: Tensor, name: str) -> Tensor:
        unit = rms_norm(x, x.shape[1:], eps=self.config["rms_norm_eps"])
        return unit * round_value(self.weights[f"{name}.weight"])

    def attention(self, *qkv: Tensor) -> Tensor:
        dim, length = self.config["head_dim"], len(qkv[0])
        q, k, v = (stored(x).view(length, -1, dim).transpose(0, 1) for x in qkv)
        speeds = self.config["rope_parameters"]["rope_theta"] ** (-torch.arange(0, dim, 2) / dim)
        angles = torch.outer(torch.arange(length), speeds).repeat(1, 2)
        q, k = (
            stored(
                x * angles.cos()
                + torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], 2) * angles.sin()
            )
            for x in (q, k)
        )
        k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
        mask = torch.full((length, length), -torch.inf).triu(1)
        probabilities = (round_gradient(q @ k.mT) * dim**-0.5 + mask).softmax(2)
        return (round_value(probabilities) @ v).transpose(0, 1).flatten(1)

    def loss(self, sequence: Tensor) -> Tensor:
        x = stored(self.weights["model.embed_tokens.weight"][sequence[:-1]])
        for index in range(self.config["num_hidden_layers"]):
            block = f"model.layers.{index}."
            names = [f"{block}self_attn.{name}_proj" for name in "qkvo"]
            qkv = self.linears(self.norm(x, block + "input_layernorm"), *names[:3])
            x = stored(x + self.linears(self.attention(*qkv), names[3])[0])
            names = [f"{block}mlp.{name}_proj" for name in ("gate", "up", "down")]
            gate, up = self.linears(self.norm(x, block + "post_attention_layernorm"), *names[:2])
            x = stored(x + self.linears(silu(stored(gate)) * stored(up), names[2])[0])
        (logits,) = self.linears(self.norm(x, "model.norm"), "lm_head")
        return cross_entropy(stored(logits), sequence[1:])


def train(model: Llama, count: int, changes: dict[str, int]) -> list[dict[str, float]]:
    flags = json.loads((FOLDER / "even/expected.json").read_text())["flags"] | changes
    text = torch.tensor(list((FOLDER / "text.txt").read_bytes()))
    batches = text.unfold(0, flags["seq_len"] + 1, flags["seq_len"]).split(flags["global_batch"])
    weights = list(model.weights.values())
    groups = [
        {"params": [w], "weight_decay": flags["weight_decay"] * (w.ndim > 1)} for w in weights
    ]
    optimizer = torch.optim.AdamW(groups, lr=flags["lr"], betas=(0.9, 0.95), eps=1e-8)
    steps: list[dict[str, float]] = []
    for batch in batches[:count]:
        optimizer.zero_grad()
        # A microbatch is one sequence. Its gradients are cast before they are divided.
        total = torch.stack([model.loss(sequence) for sequence in batch]).sum()
        total.backward()
        for weight in weights:
            weight.grad /= len(batch)
        norm = torch.nn.utils.clip_grad_norm_(weights, flags["clip_norm"])
        optimizer.step()
        for layer in model.layers.values():
            layer.end_step(len(steps) + 1)
        steps.append({"loss": total.item() / len(batch), "grad_norm": norm.item()})
    return steps


def main() -> None:
    for name, configs, count, changes in (
        ("recipes", CONFIGS, STEPS, {}),
        ("mixes", MIXES, MIX_STEPS, {"lr": 0, "global_batch": 1}),
    ):
        runs = [
            {"config": config, "steps": train(Llama(config), count, changes)} for config in configs
        ]
        (FOLDER / f"even/{name}.json").write_text(json.dumps(runs, indent=2) + "\n")


if __name__ == "__main__":
    main()
