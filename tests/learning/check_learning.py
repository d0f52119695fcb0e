"""Checks that //tools/train learns the 1.1 MB Tiny Shakespeare text, under every recipe
and with narrow optimizer state.

    check_learning.py TRAIN_BINARY TEXT [SEED...]

It prints PASSED or FAILED for each check. docs/fp8.md tells how the limits were set.
"""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# The default model and recipe, for the first steps of the default run.
DEFAULT_STEPS = 120
DEFAULT_LIMIT = 2.40

# The recipes are compared on a smaller model, at a learning rate that leaves little noise.
SMALL_MODEL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
SMALL_FLAGS = ["--seq_len=64", "--microbatch_size=4", "--global_batch=8", "--warmup_steps=20"]
SMALL_STEPS = 200
RECIPES = ["delayed", "current", "rowwise", "blockwise", "mxfp8"]
MAX_GAP = 0.005
FP4_RECIPES = ["nvfp4", "mxfp4"]
MAX_FP4_GAP = 0.02
NARROW = ["--optimizer_state=8bit", "--master_dtype=bf16"]
MAX_NARROW_GAP = 0.01


def final_loss(metrics: str, steps: int) -> float:
    """The mean of the last quarter of a run. It is NaN unless every step is there and sound."""
    lines = [json.loads(line) for line in metrics.splitlines()]
    losses: list[float] = [
        line["loss"] for line in lines if line["loss"] is not None and not line["skipped"]
    ]
    if len(lines) != steps or len(losses) != steps:
        return math.nan
    last = losses[-(steps // 4) :]
    return sum(last) / len(last)


def train(command: list[str], steps: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--out={out}", f"--steps={steps}"]
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
        return final_loss(Path(out, "metrics.jsonl").read_text(), steps)


def checks(command: list[str], folder: Path) -> Iterator[tuple[str, bool, str]]:
    loss = train(command, DEFAULT_STEPS)
    yield "shakespeare", loss < DEFAULT_LIMIT, f"{loss:.3f}"

    (folder / "config.json").write_text(json.dumps(SMALL_MODEL))
    small = [*command, f"--model={folder}/config.json", *SMALL_FLAGS]
    wide = train([*small, "--precision=fp32"], SMALL_STEPS)
    for recipe in RECIPES + FP4_RECIPES:
        gap = train([*small, f"--fp8_recipe={recipe}"], SMALL_STEPS) / wide - 1
        yield recipe, abs(gap) < (MAX_GAP if recipe in RECIPES else MAX_FP4_GAP), f"{gap:+.2%}"
    for optimizer in ("adamw", "muon"):
        chosen = [*small, f"--optimizer={optimizer}"]
        gap = train([*chosen, *NARROW], SMALL_STEPS) / train(chosen, SMALL_STEPS) - 1
        yield f"narrow_{optimizer}", abs(gap) < MAX_NARROW_GAP, f"{gap:+.2%}"
    # The limit notices a scale that is 16 times too large.
    gap = train([*small, "--fp8_margin=-4"], SMALL_STEPS) / wide - 1
    yield "saturated", gap > MAX_GAP, f"{gap:+.2%}"


def main() -> int:
    binary, text, *seeds = sys.argv[1:]
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds or ["0"]:
            command = [binary, f"--data={text}", f"--seed={seed}"]
            for name, good, figure in checks(command, Path(folder)):
                print(name, "PASSED" if good else "FAILED", figure, flush=True)
                failures += not good
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
