"""Checks that `transformers` and PEFT open what each family exports, and get the trained loss.

    tools/bazel build //tools/train
    tools/env --name=transformers python tests/models/check_fine_tuning.py

Trains each model of tests/train/parity in full and with LoRA. Then prints the relative gap between
the run's last validation loss and the loss that `transformers` gets from each export.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, PreTrainedModel

ROOT = Path(__file__).absolute().parents[2]
FIXTURES = ROOT / "tests/train/parity"
TEXT = FIXTURES / "text.txt"
SEQ_LEN = 12
SEQUENCES = 32
TOLERANCE = 1e-5


def train(model: str, out: Path, *flags: str) -> float:
    command = [str(ROOT / "bazel-bin/tools/train/train"), f"--model={FIXTURES / model}", *flags]
    command += [f"--data={TEXT}", f"--val_data={TEXT}", f"--eval_sequences={SEQUENCES}"]
    command += [f"--seq_len={SEQ_LEN}", "--steps=20", "--lr=0.01", "--precision=fp32"]
    subprocess.run([*command, f"--out={out}", "--export"], check=True, stdout=subprocess.DEVNULL)
    return float(json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"])


def open_model(folder: Path) -> PreTrainedModel:
    if folder.name == "adapter":
        return AutoPeftModelForCausalLM.from_pretrained(folder, dtype="float32")
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if any(report.values()):
        sys.exit(f"{folder} did not load cleanly: {report}")
    return model


def loss_of(folder: Path) -> float:
    rows = torch.tensor(list(TEXT.read_bytes())).unfold(0, SEQ_LEN + 1, SEQ_LEN)[:SEQUENCES]
    with torch.no_grad():
        logits = open_model(folder)(rows[:, :-1]).logits
    return float(torch.nn.functional.cross_entropy(logits.transpose(1, 2), rows[:, 1:]))


def main() -> None:
    ways = {
        "in full": [],
        "with LoRA": ["--lora_rank=4", "--lora_alpha=10"],
        "with LoRA in some layers": ["--lora_rank=2", "--lora_targets=v_proj,1.mlp.up_proj"],
    }
    passed = True
    for model in ["even", "mistral", "qwen2", "qwen3", "smollm3"]:
        for way, flags in ways.items():
            with tempfile.TemporaryDirectory() as out:
                trained = train(model, Path(out), *flags)
                for name in ["model", "adapter"] if flags else ["model"]:
                    gap = abs(loss_of(Path(out, name)) / trained - 1)
                    print(f"{model} {way}, {name}/: {gap:.1e}", flush=True)
                    passed &= gap < TOLERANCE
    if not passed:
        sys.exit(f"FAILED: a gap is above {TOLERANCE}")


if __name__ == "__main__":
    main()
