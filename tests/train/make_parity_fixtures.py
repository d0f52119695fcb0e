"""Remakes tests/train/parity: small models, and what PyTorch gets from training them.

    tools/env --name=pytorch python tests/train/make_parity_fixtures.py

Each folder is a Hugging Face model with an expected.json: the flags of //tools/train, and the loss
and gradient norm of each step of a plain, unsharded run. One also has a muon.json, for the same
run with Muon.
"""

import json
import random
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

FOLDER = Path(__file__).parent / "parity"


@dataclass(frozen=True)
class Flags:
    seq_len: int
    microbatch_size: int
    global_batch: int
    clip_norm: float
    steps: int = 10
    lr: float = 3e-3
    weight_decay: float = 4.0
    freeze: str = ""


@dataclass(frozen=True)
class Case:
    name: str
    stored_as: torch.dtype
    flags: Flags
    config: dict[str, Any]
    family: str = "llama"


UNEVEN = Flags(seq_len=9, microbatch_size=2, global_batch=10, clip_norm=1.0)
SMALL = {
    "vocab_size": 128,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
# Every product of a block can run in FP8.
EVEN = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SHORT = Flags(seq_len=12, microbatch_size=1, global_batch=4, clip_norm=1.0)

CASES = [
    # No size suits a vector or FP8, and five microbatches leave some ranks idle.
    Case(
        "odd",
        torch.float32,
        Flags(seq_len=37, microbatch_size=3, global_batch=15, clip_norm=0.5),
        {
            "vocab_size": 127,
            "hidden_size": 21,
            "intermediate_size": 29,
            "num_hidden_layers": 2,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 10,
            "pad_token_id": ord(" "),
            "rope_theta": 500.0,
        },
    ),
    Case(
        "even",
        torch.bfloat16,
        Flags(seq_len=16, microbatch_size=1, global_batch=12, clip_norm=100.0),
        EVEN,
    ),
    Case("tied", torch.float16, UNEVEN, {**SMALL, "tie_word_embeddings": True}),
    # The backward stops at the second block, in which only one weight trains.
    Case(
        "frozen",
        torch.float16,
        replace(UNEVEN, freeze=r"embed|layers\.0|layers\.1\.(?!mlp.down)|k_proj|model\.norm"),
        SMALL,
    ),
    # Of the eight frequencies, two are kept, two are blended and four are divided.
    Case(
        "llama3",
        torch.bfloat16,
        Flags(seq_len=40, microbatch_size=1, global_batch=2, clip_norm=1.0, steps=4),
        {
            **SMALL,
            "num_hidden_layers": 1,
            "head_dim": 16,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 100.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 48,
            },
        },
    ),
    # The window is as long as a sequence, and so never acts.
    Case(
        "mistral",
        torch.bfloat16,
        SHORT,
        {
            **EVEN,
            "sliding_window": SHORT.seq_len,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0},
        },
        "mistral",
    ),
    Case("qwen2", torch.bfloat16, SHORT, {**EVEN, "tie_word_embeddings": True}, "qwen2"),
    Case("qwen3", torch.bfloat16, SHORT, {**EVEN, "head_dim": 16}, "qwen3"),
    Case(
        "smollm3",
        torch.bfloat16,
        SHORT,
        {
            **EVEN,
            "no_rope_layer_interval": 2,
            "attention_bias": True,
            "mlp_bias": True,
            "pad_token_id": ord("e"),
            "bos_token_id": None,
            "eos_token_id": None,
        },
        "smollm3",
    ),
]


def make_text() -> str:
    rng = random.Random(0)
    words = ["shard", "gather", "reduce", "scale", "rank", "unit", "stream", "Amax", "FP8,", "end."]
    return " ".join(rng.choice(words) for _ in range(500)) + "\n"


def make_model(case: Case) -> PreTrainedModel:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(case.family, **case.config, use_cache=False)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Wider than the usual start, so that attention, biases and the norms' weights matter.
            parameter.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.2)
            parameter.copy_(parameter.to(case.stored_as))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (case.flags.freeze and re.search(case.flags.freeze, name)))
    return model


def make_optimizers(
    model: PreTrainedModel, flags: Flags, muon: bool
) -> list[torch.optim.Optimizer]:
    matrices = {p for name, p in model.named_parameters() if muon and "_proj" in name}
    groups = [
        {"params": [p], "weight_decay": flags.weight_decay if p.ndim > 1 else 0.0}
        for p in model.parameters()
        if p not in matrices
    ]
    adamw = torch.optim.AdamW(groups, lr=flags.lr, betas=(0.9, 0.95), eps=1e-8)
    if not muon:
        return [adamw]
    return [
        adamw,
        torch.optim.Muon(
            list(matrices), flags.lr, flags.weight_decay, adjust_lr_fn="match_rms_adamw"
        ),
    ]


# The loss of some of the endless stream of sequences.
Loss = Callable[[PreTrainedModel, torch.Tensor], torch.Tensor]


def loss_on_text(text: str, seq_len: int) -> Loss:
    sequences = torch.tensor(list(text.encode())).unfold(0, seq_len + 1, seq_len)

    def loss(model: PreTrainedModel, rows: torch.Tensor) -> torch.Tensor:
        batch = sequences[rows % len(sequences)]
        logits = model(batch[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch[:, 1:])

    return loss


def record(
    path: Path, model: PreTrainedModel, loss_of: Loss, flags: Flags, muon: bool = False
) -> None:
    """Trains the model, and writes the flags and each step's results."""
    optimizers = make_optimizers(model, flags, muon)
    steps = []
    for step in range(flags.steps):
        loss = loss_of(model, step * flags.global_batch + torch.arange(flags.global_batch))
        model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), flags.clip_norm)
        for optimizer in optimizers:
            optimizer.step()
        steps.append({"loss": loss.item(), "grad_norm": norm.item()})
    path.write_text(json.dumps({"flags": asdict(flags), "steps": steps}, indent=2) + "\n")


def main() -> None:
    text = make_text()
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "text.txt").write_text(text)
    for case in CASES:
        folder = FOLDER / case.name
        make_model(case).to(case.stored_as).save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        loss_of = loss_on_text(text, case.flags.seq_len)
        record(folder / "expected.json", make_model(case), loss_of, case.flags)
        if case.name == "odd":
            flags = replace(case.flags, lr=0.02, weight_decay=0.5)
            record(folder / "muon.json", make_model(case), loss_of, flags, muon=True)


if __name__ == "__main__":
    main()
