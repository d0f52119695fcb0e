"""Makes single measurements: of our trainer, of the peer, and of microbenchmarks."""

import contextlib
import json
import math
import os
import random
import statistics
import string
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import children
from .children import BenchError
from .workloads import FP4_RECIPES, FP8_RECIPES, RANKS, WARM_UP_STEPS, WORKLOADS, Run

# Both sides train with these.
_OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.1, "clip_norm": 1.0}

_AVX2 = {
    "SHARD8_MAX_CPU_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
}

# The one that each family of microbenchmarks reports.
_COUNTERS = ("flops_per_core", "seconds_per_unit", "seconds_per_param", "bytes_per_second")


@dataclass(frozen=True)
class Programs:
    train: Path
    micro: Path
    env: Path  # tools/env
    mpirun: Path
    compiler: Path

    @staticmethod
    def in_runfiles(runfiles: Path) -> "Programs":
        build = Path((runfiles / "shard8_build/prefix").read_text()) / "bin"
        tools = runfiles / "shard8/tools"
        return Programs(
            train=tools / "train/train",
            micro=tools / "bench/micro",
            env=tools / "env",
            mpirun=build / "mpirun",
            compiler=build / "x86_64-conda-linux-gnu-g++",
        )


def steady_rate(what: str, steps: list[dict[str, Any]]) -> float:
    """The median tokens/s after warming up. A step that did not train is no measurement."""
    for number, step in enumerate(steps, 1):
        if step.get("skipped") or step["loss"] is None or not math.isfinite(step["loss"]):
            raise BenchError(f"{what}: step {number} was not finite")
    if len(steps) <= WARM_UP_STEPS:
        raise BenchError(f"{what}: ended after {len(steps)} steps")
    return float(statistics.median(step["tokens_per_s"] for step in steps[WARM_UP_STEPS:]))


def counters(report: dict[str, Any]) -> dict[str, float]:
    """By name, from Google Benchmark's JSON."""
    values = {}
    for entry in report["benchmarks"]:
        name = entry["name"].partition("/real_time")[0]
        if entry.get("error_occurred"):
            raise BenchError(f"the microbenchmark {name} failed: {entry['error_message']}")
        values[name] = next(entry[counter] for counter in _COUNTERS if counter in entry)
    return values


class Runner(contextlib.ExitStack):
    """Leaving its block ends the peer and removes all files but the peer's compiled kernels."""

    def __init__(self, programs: Programs, data: Path | None, steps: int | None, avx2: bool):
        super().__init__()
        self._programs = programs
        self._steps = steps
        self._isa = "avx2" if avx2 else "native"
        self._env = {**os.environ, **(_AVX2 if avx2 else {})}
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shard8-")))
        self._log = self._folder / "log"
        self._data = data or self._generate_text()
        self._peer: subprocess.Popen[str] | None = None
        # How each side describes itself, once it has run.
        self.descriptions: dict[str, str] = {}

    def micro(self, family: str) -> dict[str, float]:
        out = self._folder / "micro.json"
        command = [
            str(self._programs.micro),
            f"--benchmark_filter=^{family}/",
            "--benchmark_min_time=0.2s",
            f"--benchmark_out={out}",
        ]
        children.run(f"the microbenchmarks of {family}", command, self._env, self._log)
        return counters(json.loads(out.read_text()))

    def train(self, run: Run) -> tuple[float, float | None]:
        """Returns tokens/s, and the peak resident MiB of all ranks where that is known."""
        workload = WORKLOADS[run.workload]
        model = self._folder / f"{run.workload}.json"
        model.write_text(json.dumps(workload.config()))
        with tempfile.TemporaryDirectory(dir=self._folder) as out:
            options = {
                "model": str(model),
                "data": str(self._data),
                "out": out,
                "ranks": run.ranks,
                "steps": self._steps or workload.steps,
                "seq_len": workload.seq_len,
                "microbatch_size": workload.microbatch_size,
                "precision": run.precision,
                **_OPTIMIZER,
            }
            if run.precision in FP8_RECIPES + FP4_RECIPES:
                options |= {"precision": "fp8", "fp8_recipe": run.precision}
            mib = self._train_peer(run, options) if run.is_peer else self._train(run, options)
            lines = Path(out, "metrics.jsonl").read_text().splitlines()
        return steady_rate(str(run), [json.loads(line) for line in lines]), mib

    def _generate_text(self) -> Path:
        path = self._folder / "text"
        path.write_text("".join(random.Random(0).choices(string.ascii_letters + " \n", k=1 << 17)))
        return path

    def _train(self, run: Run, options: dict[str, Any]) -> float | None:
        command = [
            str(self._programs.train),
            *(f"--{name}={value}" for name, value in options.items()),
            f"--global_batch={RANKS * options['microbatch_size']}",
            "--threads=1",
            "--shuffle=false",
            "--lr_schedule=constant",
            "--warmup_steps=0",
        ]
        if run.side == "mpi":
            local = ["--allow-run-as-root", "--oversubscribe"]
            shared_memory = ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
            command[:0] = [str(self._programs.mpirun), *local, *shared_memory, "-np", str(RANKS)]
        mib = children.run(str(run), command, self._env, self._log)
        record = json.loads(Path(options["out"], "run.json").read_text())
        self.descriptions["shard8"] = record["device"]
        return None if run.side == "mpi" else mib

    def _train_peer(self, run: Run, options: dict[str, Any]) -> float:
        log = self._folder / "peer.log"
        peer = self._peer = self._peer or self._start_peer(log)
        assert peer.stdin and peer.stdout
        with contextlib.suppress(BrokenPipeError):
            request = {**options, "compile": run.side == "compiled"}
            print(json.dumps(request), file=peer.stdin, flush=True)
        if not (line := peer.stdout.readline()):
            raise children.failure(str(run), peer.wait(), log)
        reply = json.loads(line)
        self.descriptions["peer"] = reply["description"]
        return float(reply["mib"])

    def _start_peer(self, log: Path) -> subprocess.Popen[str]:
        tool = [str(self._programs.env), "--name=pytorch"]
        # This installs PyTorch on first use, and says so on the terminal.
        prefix = subprocess.run([*tool, "--prefix"], stdout=subprocess.PIPE, text=True)
        if prefix.returncode != 0:
            raise BenchError("cannot install PyTorch; --no_peer runs without it")
        env = {
            **self._env,
            "CXX": str(self._programs.compiler),
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": f"{prefix.stdout.strip()}-inductor-{self._isa}",
            # A pool of compilers would still be starting while the first steps are timed.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        command = [*tool, "python", "-I", "-B", str(Path(__file__).with_name("peer.py"))]
        return self.enter_context(children.started(command, env, log, pipes=True))
