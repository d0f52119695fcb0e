"""Jobs of real processes, for tests."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
import unittest
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

MPIRUN = str(Path("tests/support/mpirun.sh").absolute())
TRAIN = str(Path("tools/train/train").absolute())
FIXTURES = Path("tests/train/parity").absolute()
SMALL = [
    f"--model={FIXTURES / 'even'}",
    f"--data={FIXTURES / 'text.txt'}",
    "--seq_len=16",
    "--microbatch_size=1",
    "--global_batch=6",
]
TIMEOUT = 4
# How long after its timeout a failed job may go on.
GRACE = 10
ENDLESS = [*SMALL, "--steps=1000000", f"--timeout={TIMEOUT}s"]


def wait_until(condition: Callable[[], object], seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds:.1f} s for {what}")
        time.sleep(0.02)


class Job:
    """A command and all that it starts, which a mark in their environment identifies."""

    def __init__(self, command: list[str], folder: Path, env: dict[str, str]) -> None:
        self.mark = uuid.uuid4().hex
        self.log = folder / f"{self.mark}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **env, "SHARD8_TEST_JOB": self.mark},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def pids(self, variable: str = "") -> list[int]:
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                variables = path.read_bytes().decode(errors="replace").split("\0")
                if f"SHARD8_TEST_JOB={self.mark}" in variables and variable in [*variables, ""]:
                    found.append(int(path.parent.name))
        return found

    def signal_rank(self, rank: int, number: int) -> None:
        (pid,) = self.pids(f"OMPI_COMM_WORLD_RANK={rank}")
        os.kill(pid, number)

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def finish(self, seconds: float) -> int:
        """Returns the exit code, once no process of the job is left."""
        try:
            wait_until(
                lambda: self.process.poll() is not None and not self.pids(), seconds, "the end"
            )
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.output()}") from None
        return self.process.returncode

    def kill(self) -> None:
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=os.environ["TEST_TMPDIR"]))

    def start(self, *command: str, **env: str) -> Job:
        job = Job(list(command), self.folder, env)
        self.addCleanup(job.kill)
        return job

    def succeed(self, *command: str, **env: str) -> str:
        job = self.start(*command, **env)
        self.assertEqual(job.finish(300), 0, job.output())
        return job.output()

    def assert_fails(self, job: Job, *patterns: str, seconds: float = TIMEOUT + GRACE) -> None:
        self.assertNotEqual(job.finish(seconds), 0, job.output())
        for pattern in patterns:
            self.assertRegex(job.output(), pattern)

    def await_training(self, job: Job, out: str = "out") -> None:
        metrics = self.folder / out / "metrics.jsonl"
        wait_until(lambda: metrics.exists() or job.process.poll() is not None, 60, "a step")
        self.assertTrue(metrics.exists(), job.output())

    def curve(self, out: str) -> list[tuple[float, float]]:
        lines = (self.folder / out / "metrics.jsonl").read_text().splitlines()
        return [(step["loss"], step["grad_norm"]) for step in map(json.loads, lines)]

    def ring(self, rank: int) -> Any:
        return json.loads((self.folder / f"out/collectives/rank-{rank}.json").read_text())
