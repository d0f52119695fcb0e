"""What each stage runs, and which figures it gives."""

from __future__ import annotations

import json
import math
import os
import shutil
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import libraries

Figures = dict[str, Any]

# The files of tests that have stages of their own. Each stage is a process, so a crash or a hang in
# one loses nothing of the others.
FILES = {
    "contracts": ["contracts"],
    "kernels": [
        "device",
        "matmul",
        "cast",
        "vendor",
        "recipes",
        "kernels",
        "fusion",
        "adamw",
        "narrow",
        "against_cpu",
    ],
    "parity": ["parity", "recipe_runs", "training", "head"],
    "borrowing": ["own_model"],
}
NEVER = "~[cpu]~[measure]"


def only(stage: str) -> str:
    """A choice of tests for Catch2."""
    return ",".join(f"[#{file}_test]{NEVER}" for file in FILES[stage])


def all_but(*stages: str) -> str:
    return "".join(f"~[#{file}_test]" for stage in stages for file in FILES[stage]) + NEVER


class Skipped(Exception):
    """The machine lacks what a stage needs."""


class Unsound(Exception):
    """One of the archive's programs failed, or its figures show that it went wrong."""


@dataclass(frozen=True)
class Machine:
    scratch: Path
    gpus: int
    env: dict[str, str]  # For the archive's programs.


@dataclass(frozen=True)
class Command:
    words: list[str]
    env: dict[str, str]


@dataclass(frozen=True)
class Stage:
    name: str
    checks: str
    # The part of the budget that it may always use, if that much is left.
    share: float
    command: Callable[[Machine], Command]
    # Called however the command ended. It returns what there is.
    figures: Callable[[Machine], Figures] = lambda _: {}
    verify: Callable[[Figures], None] = lambda _: None
    needs: str | None = None
    runs_shard8: bool = True  # If not, a failure says nothing about it.


def _tests(machine: Machine, choice: str, share_gpu: bool = True) -> Command:
    words = ["bin/gpu_tests", "--filenames-as-tags", "--order=decl", "--durations=yes", choice]
    return Command(words, {**machine.env, **({"SHARD8_TEST_SHARE_GPU": "1"} if share_gpu else {})})


def _nccl(machine: Machine) -> Command:
    if machine.gpus < 2:
        raise Skipped("there is one GPU")
    choice = all_but("contracts", "kernels", "borrowing") + "~[#threads_test]"
    return _tests(machine, choice, share_gpu=False)


def _sanitized(machine: Machine, tool: str) -> Command:
    folders = os.pathsep.join([os.environ.get("PATH", ""), str(libraries.toolkit() / "bin")])
    sanitizer = shutil.which("compute-sanitizer", path=folders)
    if sanitizer is None:
        raise Skipped("there is no compute-sanitizer")
    tests = _tests(machine, only("kernels"))
    flags = [f"--tool={tool}", "--error-exitcode=1"]
    # NVIDIA's own kernels are not ours to check, and some tests make CUDA calls fail on purpose.
    flags += ["--kernel-name=kns=shard8", "--report-api-errors=no"]
    return Command([os.path.abspath(sanitizer), *flags, *tests.words], tests.env)


def _read_lines(path: Path) -> list[Figures]:
    """A program that was stopped may have written no file, or only a part of its last line."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def _merged_lines(path: Path) -> Figures:
    return {key: value for line in _read_lines(path) for key, value in line.items()}


def _training(machine: Machine) -> Command:
    return Command(["bin/train", "--device=cuda", f"--out={machine.scratch / 'run'}"], machine.env)


def _training_figures(machine: Machine) -> Figures:
    steps = _read_lines(machine.scratch / "run/metrics.jsonl")
    if not steps:
        return {}
    return {
        "steps": len(steps),
        "first_loss": steps[0]["loss"],
        "last_loss": steps[-1]["loss"],
        "tokens_per_s": statistics.median(step["tokens_per_s"] for step in steps),
    }


def _verify_learning(figures: Figures) -> None:
    first, last = (figures.get(key) or math.nan for key in ("first_loss", "last_loss"))
    if not last < 0.75 * first:
        raise Unsound(f"the loss went from {first} to {last}; it should fall by over a quarter")


def _benchmarks(machine: Machine) -> Command:
    figures = machine.scratch / "benchmarks.jsonl"
    return Command(["bin/gpu_benchmarks", f"--figures={figures}"], machine.env)


def _benchmark_figures(machine: Machine) -> Figures:
    return _merged_lines(machine.scratch / "benchmarks.jsonl")


def _large(machine: Machine) -> Command:
    figures = machine.scratch / "7b.jsonl"
    return Command(["bin/gpu_benchmarks", "--large", f"--figures={figures}"], machine.env)


def _pytorch(machine: Machine) -> Command:
    ours = _benchmark_figures(machine)
    if "llama_bf16_tokens_per_s" not in ours:
        raise Skipped("the benchmarks gave nothing to compare with")
    peer = Path(__file__).with_name("peer.py")
    words = [sys.executable, "-u", str(peer), json.dumps(ours), str(machine.scratch / "peer.jsonl")]
    return Command(words, dict(os.environ))  # PyTorch brings its own libraries.


STAGES = [
    Stage(
        "contracts",
        "what cuBLASLt accepts and refuses",
        1 / 8,
        lambda machine: _tests(machine, only("contracts")),
    ),
    Stage("kernels", "each kernel against the CPU", 1 / 4, lambda m: _tests(m, only("kernels"))),
    Stage(
        "training",
        "that the default run learns in FP8",
        1 / 4,
        _training,
        _training_figures,
        _verify_learning,
    ),
    Stage(
        "benchmarks",
        "the speed of casts, products, fused kernels, attention and a Llama",
        1 / 4,
        _benchmarks,
        _benchmark_figures,
    ),
    Stage(
        "pytorch",
        "PyTorch's speed on the same Llama",
        1 / 3,
        _pytorch,
        lambda machine: _merged_lines(machine.scratch / "peer.jsonl"),
        needs="benchmarks",
        runs_shard8=False,
    ),
    Stage(
        "7b",
        "the speed of a 7B Llama on one GPU, with narrow state and with offload",
        1 / 3,
        _large,
        lambda machine: _merged_lines(machine.scratch / "7b.jsonl"),
    ),
    Stage(
        "parity", "training against PyTorch and the CPU", 1 / 4, lambda m: _tests(m, only("parity"))
    ),
    Stage(
        "suites",
        "the other tests, with all ranks on one GPU",
        1 / 2,
        lambda m: _tests(m, all_but(*FILES)),
    ),
    Stage(
        "borrowing",
        "a program's own streams and NCCL",
        1 / 4,
        lambda m: _tests(m, only("borrowing")),
    ),
    Stage("nccl", "NCCL between GPUs", 1 / 2, _nccl),
    Stage("memcheck", "the kernels' memory accesses", 1 / 2, lambda m: _sanitized(m, "memcheck")),
    Stage("racecheck", "races in shared memory", 1 / 2, lambda m: _sanitized(m, "racecheck")),
]
