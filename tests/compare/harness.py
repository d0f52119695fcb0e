"""Writes run folders, and runs the tool on them as a user would."""

import json
import os
import subprocess
import tempfile
import unittest
from collections.abc import Iterable, Sequence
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


def write_lines(path: Path, records: Iterable[Json]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def column(report: Json, key: str) -> list[Any]:
    return [run[key] for run in report["runs"]]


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

    def table(self, *args: str) -> list[str]:
        """The lines of the text, with single spaces between cells."""
        text = self.compare("--no_html", *args).stdout
        return [" ".join(line.split()) for line in text.splitlines()]

    def assert_refused(self, reason: str, *args: str, **how: Any) -> None:
        result = self.start(*args, **how)
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertEqual(len(result.stderr.splitlines()), 1, result.stderr)
        self.assertRegex(result.stderr, f"^compare: .*{reason}")
        self.assertFalse(result.stdout)
