"""Checks that `transformers`, on a CPU, gets nearly the same loss from each type of export.

    tools/bazel build //tools/train
    tools/env --name=pytorch python tests/models/check_exports.py TEXT [MODEL...]

Trains each model (by default `tiny` and `small`) on most of TEXT, and exports it in each type. Then
prints the loss on held-out text that `transformers` gets from each export, and the loss that
//tools/train gets with the export as its --model.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

TRAIN = Path(__file__).parents[2] / "bazel-bin/tools/train/train"
SEQ_LEN = 128
GLOBAL_BATCH = 16
SEQUENCES = 8 * GLOBAL_BATCH  # As many as //tools/train evaluates.
NARROW_TOLERANCE = 0.01
RELOAD_TOLERANCE = 1e-4


def train(work: Path, model: str | Path, out: Path, *flags: str) -> float:
    """Exports to out/model, and returns the last held-out loss."""
    command = [str(TRAIN), f"--model={model}", f"--out={out}", "--export", *flags]
    command += [f"--data={work / 'train.txt'}", f"--val_data={work / 'held_out.txt'}"]
    command += [f"--seq_len={SEQ_LEN}", f"--global_batch={GLOBAL_BATCH}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return float(json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"])


def transformers_loss(folder: Path, text: bytes, dtype: str) -> float:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    if any(report.values()):
        sys.exit(f"{folder} did not load cleanly: {report}")
    # transformers 5.9.0 decodes FP8 weights to the type of their scales, whatever the model's is.
    for weight in model.parameters():
        weight.data = weight.data.to(model.config.dtype)
    rows = torch.tensor(list(text)).unfold(0, SEQ_LEN + 1, SEQ_LEN)
    with torch.no_grad():
        logits = model(rows[:, :-1]).logits.float()
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()))


def check(model: str, text: bytes, work: Path) -> bool:
    held_out = text[-(SEQUENCES * SEQ_LEN + 1) :]
    (work / "train.txt").write_bytes(text[: -len(held_out)])
    (work / "held_out.txt").write_bytes(held_out)
    train(work, model, work / "trained", "--steps=300")
    unchanged = ["--steps=1", "--lr=0", "--precision=fp32"]
    passed = True
    for dtype in ["fp32", "bf16", "fp8"]:
        train(work, work / "trained/model", work / dtype, *unchanged, f"--export_dtype={dtype}")
        folder = work / dtype / "model"
        loss = transformers_loss(folder, held_out, "float32")
        as_configured = transformers_loss(folder, held_out, "auto")
        reloaded = train(work, folder, work / f"{dtype}_reloaded", *unchanged)
        if dtype == "fp32":
            reference = loss
        print(
            f"{model} {dtype}: {(folder / 'model.safetensors').stat().st_size} bytes; transformers"
            f" {loss:.6f} in FP32 ({loss / reference - 1:+.3%}), {as_configured:.6f} in the"
            f" config's type ({as_configured / reference - 1:+.3%}); shard8 {reloaded:.6f}",
            flush=True,
        )
        passed &= all(abs(x / reference - 1) < NARROW_TOLERANCE for x in (loss, as_configured))
        passed &= abs(reloaded / loss - 1) < RELOAD_TOLERANCE
    return passed


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    text = Path(sys.argv[1]).read_bytes()
    for model in sys.argv[2:] or ["tiny", "small"]:
        with tempfile.TemporaryDirectory() as work:
            if not check(model, text, Path(work)):
                sys.exit(f"FAILED: the losses of {model} differ by more than the tolerances")


if __name__ == "__main__":
    main()
