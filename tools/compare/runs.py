"""Loads a run's settings and metrics."""

import math
import os
import statistics
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from . import phases
from .phases import History, Phase
from .records import CompareError, Warn, read_document, read_lines
from .settings import Settings

FORMAT_VERSION = 1
MAX_RUNS = 256
MAX_STEPS = 10_000_000
MAX_STEP_NUMBER = 2**53


@dataclass
class Run:
    name: str
    folder: str
    phases: list[Phase]  # At least one. Each differs from the one before.
    may_hide_phases: bool
    steps: Sequence[int]  # Rising.
    losses: Sequence[float]  # One for each of `steps`; NaN where it was not finite.
    tokens_per_s: float | None  # The median.
    skipped: int

    @property
    def settings(self) -> Settings:
        """Those of the last phase."""
        return self.phases[-1].settings

    @property
    def last_step(self) -> int:
        return self.steps[-1] if self.steps else 0

    @property
    def unfinished(self) -> bool:
        planned = self.settings.get("steps")
        return isinstance(planned, int) and self.last_step < planned


@dataclass
class _Version:
    format_version: int


@dataclass(slots=True)
class _Metrics:
    step: int
    loss: float | None
    tokens_per_s: float | None = None
    skipped: bool = False


def _load_history(folder: str) -> History:
    if not os.path.isdir(folder):
        problem = "is not a folder" if os.path.exists(folder) else "does not exist"
        raise CompareError(f'"{folder}" {problem}; give the folders that train wrote')
    path = os.path.join(folder, "run.json")
    if os.access(folder, os.X_OK) and not os.path.lexists(path):
        raise CompareError(f"{folder} has no run.json; give the folders that train wrote")
    # The version comes first, since a newer one may lay out the rest differently.
    version = read_document(path, _Version).format_version
    if version != FORMAT_VERSION:
        raise CompareError(
            f"{path} has format_version {version}, and this tool reads {FORMAT_VERSION}; "
            "use the shard8 that wrote it"
        )
    return phases.from_record(path, read_document(path, phases.RunRecord))


def _load(name: str, folder: str, history: History, warn: Warn) -> Run:
    steps, losses, speeds = array("q"), array("d"), array("d")
    skipped = previous = 0
    path = os.path.join(folder, "metrics.jsonl")
    # The trainer makes the file at the end of its first step.
    for number, line in read_lines(path, _Metrics, warn) if os.path.lexists(path) else ():
        if not previous < line.step <= MAX_STEP_NUMBER:
            raise CompareError(f"{path}:{number}: step {line.step} cannot follow step {previous}")
        if len(steps) == MAX_STEPS:
            raise CompareError(f"{path} has more than {MAX_STEPS:,} steps")
        previous = line.step
        steps.append(line.step)
        losses.append(math.nan if line.loss is None else line.loss)
        if line.tokens_per_s is not None:
            speeds.append(line.tokens_per_s)
        skipped += line.skipped
    speed = statistics.median(speeds) if speeds else None
    resolved = phases.resolve(history, steps)
    return Run(name, folder, resolved, history.may_hide_phases, steps, losses, speed, skipped)


def _names(folders: Sequence[str]) -> list[str]:
    """The shortest end of each path that no other folder has. A repeated folder gets a number."""
    # A file name need not be UTF-8, but JSON and HTML must be.
    paths = [
        PurePath(os.fsencode(os.path.abspath(folder)).decode(errors="backslashreplace")).parts
        for folder in folders
    ]
    ends = Counter(path[start:] for path in set(paths) for start in range(len(path)))
    names: list[str] = []
    for path in paths:
        start = max(start for start in range(len(path)) if ends[path[start:]] == 1)
        name = stem = os.path.join(*path[start:])
        copy = 1
        while name in names:
            copy += 1
            name = f"{stem} #{copy}"
        names.append(name)
    return names


def load(folders: Sequence[str], warn: Warn) -> list[Run]:
    if len(folders) > MAX_RUNS:
        raise CompareError(f"{len(folders)} runs are too many; the limit is {MAX_RUNS}")
    # A mistyped folder is reported before any long file is read.
    histories = [_load_history(folder) for folder in folders]
    return [_load(*run, warn) for run in zip(_names(folders), folders, histories, strict=True)]
