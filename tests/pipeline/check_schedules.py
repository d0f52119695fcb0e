"""Trains under each schedule file that is named, and compares with the same run without a pipeline.

Build //tools/train and //tools/schedule first, and run this from the workspace's root.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURES = Path("tests/train/parity")
# For the loss and the gradient norm, step by step.
TOLERANCES = {"fp32": [(1e-5, 1e-5)] * 5, "fp8": [(1e-5, 1e-5), (1e-3, 1e-2), (1e-3, 1e-2)]}


def train(folder: Path, *flags: str) -> list[tuple[float, float]]:
    out = Path(tempfile.mkdtemp(dir=folder))
    command = ["bazel-bin/tools/train/train", f"--out={out}", f"--model={folder}/config.json"]
    command += [f"--data={FIXTURES}/text.txt", "--seq_len=32", "--microbatch_size=1", "--threads=1"]
    subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
    steps = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [(step["loss"], step["grad_norm"]) for step in steps]


def check(folder: Path, schedule: Path, precision: str, shards: int) -> bool:
    rows = subprocess.check_output(
        ["bazel-bin/tools/schedule/schedule", schedule, "--format=csv"], text=True
    ).splitlines()
    microbatches = 1 + max(int(number) for number in re.findall(r"\dF(\d+)", rows[0]))
    flags = [f"--precision={precision}", f"--steps={len(TOLERANCES[precision])}"]
    flags.append(f"--global_batch={microbatches * shards}")
    pipeline = [f"--ranks={len(rows) * shards}", f"--pipeline_ranks={len(rows)}"]
    plain = train(folder, *flags, "--ranks=1")
    piped = train(folder, *flags, *pipeline, f"--schedule={schedule}")
    gaps = [
        (abs(value / expected - 1), limit)
        for step in zip(piped, plain, TOLERANCES[precision], strict=True)
        for value, expected, limit in zip(*step, strict=True)
    ]
    good = all(gap <= limit for gap, limit in gaps)
    print(
        f"{schedule.stem}/{precision}/{shards}",
        "PASSED" if good else "FAILED",
        f"{max(gaps)[0]:.1e}",
    )
    return good


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = json.loads((FIXTURES / "even/config.json").read_text())
        config |= {"num_hidden_layers": 9, "tie_word_embeddings": True}
        (folder / "config.json").write_text(json.dumps(config))
        results = [
            check(folder, Path(path), precision, shards)
            for path in sys.argv[1:]
            for precision in TOLERANCES
            for shards in (1, 2)
        ]
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
