"""Remakes the conversations and the adapters in tests/train/parity, and what PyTorch gets on them.

    PYTHONPATH=tools/tokenize tools/env --name=transformers python -B \\
        tests/train/make_fine_tuning_fixtures.py

The losses on conversations are those of `transformers` itself, from labels and an attention mask.
"""

import random
import shutil
from dataclasses import replace
from typing import Any

import torch
from make_parity_fixtures import (
    CASES,
    FOLDER,
    SHORT,
    Loss,
    loss_on_text,
    make_model,
    make_text,
    record,
)
from peft import LoraConfig, get_peft_model
from shards import write_conversations
from transformers import PreTrainedModel

CHAT = replace(SHORT, seq_len=24, microbatch_size=2, global_batch=6)
MODELS = {case.name: case for case in CASES}

Conversations = list[tuple[list[int], bytearray]]


def make_conversations() -> Conversations:
    """Of one to four exchanges. Some are cut, and the third and fourth have no answer."""
    rng = random.Random(0)
    conversations = []
    for index in range(23):
        mask = bytearray()
        for _ in range(rng.randint(1, 4)):
            mask += b"\0" * rng.randint(1, 6) + b"\1" * rng.randint(1, 6) * (index not in (2, 3))
        conversations.append(([rng.randrange(128) for _ in mask], mask))
    return conversations


def loss_on_chat(conversations: Conversations) -> Loss:
    length = CHAT.seq_len + 1
    tokens = torch.full((len(conversations), length), 77)
    attended = torch.zeros_like(tokens)
    labels = torch.full_like(tokens, -100)
    for row, (ids, mask) in enumerate(conversations):
        for column, (token, counts) in enumerate(zip(ids[:length], mask, strict=False)):
            tokens[row, column], attended[row, column] = token, 1
            labels[row, column] = token if counts else -100

    def loss(model: PreTrainedModel, rows: torch.Tensor) -> torch.Tensor:
        rows = rows % len(conversations)
        return model(tokens[rows], attention_mask=attended[rows], labels=labels[rows]).loss

    return loss


def with_adapter(name: str, **settings: Any) -> PreTrainedModel:
    """B does not start at zero, so that the first step already depends on all of it."""
    model = get_peft_model(make_model(MODELS[name]), LoraConfig(task_type="CAUSAL_LM", **settings))
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(FOLDER / name / "adapter")
    (FOLDER / name / "adapter/README.md").unlink()
    return model


def main() -> None:
    conversations = make_conversations()
    shutil.rmtree(FOLDER / "chat", ignore_errors=True)
    (FOLDER / "chat").mkdir()
    write_conversations(conversations, FOLDER / "chat", shard_tokens=300, wide=False)
    on_chat = loss_on_chat(conversations)
    record(FOLDER / "qwen2/chat.json", make_model(MODELS["qwen2"]), on_chat, CHAT)

    everywhere = with_adapter("qwen2", r=4, lora_alpha=12, target_modules="all-linear")
    record(FOLDER / "qwen2/lora.json", everywhere, on_chat, CHAT)
    in_one_block = with_adapter(
        "even",
        r=3,
        use_rslora=True,
        target_modules=["v_proj", "down_proj"],
        layers_to_transform=[1],
    )
    record(FOLDER / "even/lora.json", in_one_block, loss_on_text(make_text(), SHORT.seq_len), SHORT)


if __name__ == "__main__":
    main()
