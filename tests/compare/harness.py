"""Writes run folders, and runs the tool on them as a user would."""

import json
import os
import subprocess
import tempfile
import unittest
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]
ROLES = ("input", "weight", "grad_output")


def recipe(name: str, margin: int = 0, **changes: object) -> Json:
    """The "fp8" key of run.json."""
    blocks = name in ("blockwise", "mxfp8")
    role: Json = {"margin": margin, "power_of_two": blocks}
    if name == "delayed":
        role |= {"history": 1024, "amax": "largest", "start_at_one": False}
    return {
        "recipe": name,
        "format": "e4m3" if blocks else "hybrid",
        "stochastic_rounding": False,
        **dict.fromkeys(ROLES, role),
        "layers": [],
        **changes,
    }


def capped(max_headroom: int | None = 10, margin: int = 0) -> Json:
    """Delayed scaling as a shard8 that caps the amax records it."""
    fp8 = recipe("delayed", margin)
    return fp8 | {role: fp8[role] | {"max_headroom": max_headroom} for role in ROLES}


def fp4(name: str, **changes: object) -> Json:
    """The "fp8" key of run.json for nvfp4 or mxfp4."""
    own: Json = {"scale_rounding": "floor"}
    if name == "nvfp4":
        own = {"hadamard": True, "weight_tiles": True, "stochastic_rounding": True}
    return recipe(name, format=None) | own | changes


def stats(step: int, tensor: str = "t", **changes: object) -> Json:
    """A line of fp8.jsonl."""
    usual = {"format": "e4m3", "amax": 1, "scale": 224, "saturated": 0, "underflowed": 0}
    return {"step": step, "tensor": tensor, **usual, **changes}


def write_lines(path: Path, records: Iterable[Json]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def amend(folder: Path, changes: Mapping[int, Json]) -> Path:
    """Adds keys to the lines of a run's metrics.jsonl, by step."""
    path = folder / "metrics.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    write_lines(path, (line | changes.get(line["step"], {}) for line in lines))
    return folder


def column(report: Json, key: str) -> list[Any]:
    return [run[key] for run in report["runs"]]


# By the start of the runs' names, the recipe and its gap to the first.
STUDY = {
    "bf16": (None, 0.0),
    "delayed": (capped(), 0.001),
    "mxfp4": (fp4("mxfp4"), 0.04),
    "nvfp4": (fp4("nvfp4"), 0.012),
    "nvfp4-no_hadamard": (fp4("nvfp4", hadamard=False), 0.016),
    "nvfp4-no_stochastic_rounding": (fp4("nvfp4", stochastic_rounding=False), 0.025),
    "nvfp4-no_weight_tiles": (fp4("nvfp4", weight_tiles=False), 0.014),
}
STUDY_TENSORS = [f"model.layers.{n}.self_attn.q_proj.{role}" for n in range(4) for role in ROLES]


def _study_stats(is_fp4: bool) -> Iterable[Json]:
    """The first tensor has the lowest SNR, the second most underflow, the last most saturation."""
    for step in range(50, 301, 50):
        for n, tensor in enumerate(STUDY_TENSORS):
            yield stats(
                step,
                tensor,
                format="e2m1" if is_fp4 else "e4m3",
                snr_db=(17 if is_fp4 else 28) + n / 4,
                underflowed=0.15 if n == 1 else 0.05,
                saturated=n / 400,
            )


def _refuse_constant(name: str) -> None:
    raise AssertionError(f"{name} is not JSON")


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write_run(
        self,
        name: str,
        losses: Sequence[float | None],
        fp8: Json | None = None,
        record: Json | None = None,
        **options: object,
    ) -> Path:
        """`record` replaces keys of run.json, and `options` those of its options."""
        folder = self.folder / name
        folder.mkdir(parents=True)
        usual = {
            "model": "tiny",
            "data": "text.txt",
            "out": str(len(list(self.folder.rglob("*")))),
            "steps": len(losses),
            "seed": 0,
            "precision": "fp8" if fp8 else "fp32",
        }
        run = {
            "format_version": 1,
            "options": usual | options,
            "model": {"hidden_size": 128},
            "data": {"tokens": 9, "hash": "crc32c:0"},
            "val_data": None,
            "fp8": fp8,
        }
        (folder / "run.json").write_text(json.dumps(run | (record or {})))
        lines = (
            {"step": step, "loss": loss, "tokens_per_s": 100 * step**2, "skipped": loss is None}
            for step, loss in enumerate(losses, 1)
        )
        write_lines(folder / "metrics.jsonl", lines)
        return folder

    def write_phases(self, name: str, logged: int, *starts: Json) -> None:
        """Each of `starts` replaces a phase's `first_step`, `fp8`, data or options, by key."""
        path = self.write_run(name, [1] * logged) / "run.json"
        run = json.loads(path.read_text())
        phases = []
        for start in starts:
            phase = {"first_step": 1, "version": "1", "given": {}}
            phase |= {key: run[key] for key in ("fp8", "data", "val_data")}
            options = run["options"] | {key: start[key] for key in start if key not in phase}
            phase |= {key: start[key] for key in start if key in phase}
            if phase["version"] is None:
                del phase["version"], phase["given"]
            phases.append(phase | {"options": options})
        latest = {key: value for key, value in phases[-1].items() if key != "first_step"}
        path.write_text(json.dumps(run | latest | {"phases": phases}))

    def write_study(self) -> None:
        """Seven groups of three seeds in study/, with the gaps of `STUDY` at every step."""
        for name, (fp8, gap) in STUDY.items():
            for seed in range(3):
                scale = (1 + seed / 100) * (1 + gap)
                losses = [scale * (2 + 3 / step) for step in range(1, 301)]
                precision = "fp8" if fp8 else "bf16"
                how: Json = {"seed": seed, "precision": precision, "fp8_stats_every": 50}
                folder = self.write_run(f"study/{name}-{seed}", losses, fp8, **how)
                lines = {s: {"grad_norm": 1 + 1 / s, "lr": s * 1e-6} for s in range(1, 301)}
                for step in (100, 200, 300):
                    lines[step]["val_loss"] = losses[step - 1] * 1.05
                amend(folder, {s: line | {"tokens_per_s": 41_000} for s, line in lines.items()})
                if fp8:
                    write_lines(folder / "fp8.jsonl", _study_stats(fp8["recipe"] != "delayed"))

    def start(self, *args: str, **how: Any) -> subprocess.CompletedProcess[str]:
        usual: Json = {"cwd": self.folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.run([os.environ["COMPARE"], *args], text=True, **(usual | how))

    def compare(self, *args: str, **how: Any) -> subprocess.CompletedProcess[str]:
        result = self.start(*args, **how)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result

    def report(self, *args: str) -> Json:
        text = self.compare("--json", "--no_html", *args).stdout
        report: Json = json.loads(text, parse_constant=_refuse_constant)
        return report

    def table(self, *args: str, title: str = "Runs") -> list[str]:
        """The lines of the text from a table on, with single spaces between cells."""
        lines = self.compare("--no_html", *args).stdout.splitlines()
        self.assertLessEqual(max(map(len, lines)), 80)
        return [" ".join(line.split()) for line in lines[lines.index(title) + 2 :]]

    def assert_refused(self, reason: str, *args: str, **how: Any) -> None:
        result = self.start(*args, **how)
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertEqual(len(result.stderr.splitlines()), 1, result.stderr)
        self.assertRegex(result.stderr, f"^compare: .*{reason}")
        self.assertFalse(result.stdout)
