"""Loads a run's settings and metrics."""

import math
import os
import statistics
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec

from . import folders, phases
from .phases import History, Phase
from .records import CompareError, Warn, read_document, read_lines
from .series import Series
from .settings import Settings

FORMAT_VERSION = 1
MAX_STEPS = 10_000_000
MAX_STEP_NUMBER = 2**53


@dataclass
class Run:
    name: str
    folder: str
    phases: list[Phase]  # At least one. Each differs from the one before.
    may_hide_phases: bool
    stats_every: int  # The most steps between one record of fp8.jsonl and the next.
    loss: Series
    val_loss: Series
    grad_norm: Series
    lr: Series
    tokens_per_s: float | None  # The median.
    skipped: int
    tokens: int | None  # Up to the last step, as is `elapsed_s`.
    elapsed_s: float | None

    @property
    def steps(self) -> Sequence[int]:
        return self.loss.steps

    @property
    def settings(self) -> Settings:
        """Those of the last phase."""
        return self.phases[-1].settings

    @property
    def last_step(self) -> int:
        return self.loss.last_step

    @property
    def unfinished(self) -> bool:
        planned = self.settings.get("steps")
        return isinstance(planned, int) and self.last_step < planned


@dataclass
class _Version:
    format_version: int


@dataclass(slots=True)
class Metrics:
    """A line of metrics.jsonl. None stands for a loss or a norm that was not finite."""

    step: int
    loss: float | None | msgspec.UnsetType
    val_loss: float | None | msgspec.UnsetType = msgspec.UNSET
    grad_norm: float | None | msgspec.UnsetType = msgspec.UNSET
    lr: float | None | msgspec.UnsetType = msgspec.UNSET
    tokens_per_s: float | None = None
    skipped: bool = False
    tokens: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None
    elapsed_s: float | None = None
    time: float | None = None
    counted_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.counted_tokens == 0:  # The step had no answer to take a loss on.
            self.loss = msgspec.UNSET


def _load_history(folder: str) -> History:
    if not os.path.isdir(folder):
        problem = "is not a folder" if os.path.exists(folder) else "does not exist"
        raise CompareError(f'"{folder}" {problem}; give the folders that train wrote')
    path = os.path.join(folder, "run.json")
    if os.access(folder, os.X_OK) and not os.path.lexists(path):
        raise CompareError(
            f"{folder} has no run.json, nor has a folder directly inside it; "
            "give the folders that train wrote, or their parent"
        )
    # The version comes first, since a newer one may lay out the rest differently.
    version = read_document(path, _Version).format_version
    if version != FORMAT_VERSION:
        raise CompareError(
            f"{path} has format_version {version}, and this tool reads {FORMAT_VERSION}; "
            "use the shard8 that wrote it"
        )
    return phases.from_record(path, read_document(path, phases.RunRecord))


def read_metrics(folder: str, warn: Warn) -> Iterator[Metrics]:
    """Streams the lines of a run's metrics.jsonl, whose steps rise."""
    path = os.path.join(folder, "metrics.jsonl")
    previous = 0
    # The trainer makes the file at the end of its first step.
    lines = read_lines(path, Metrics, warn) if os.path.lexists(path) else iter(())
    for count, (number, line) in enumerate(lines):
        if not previous < line.step <= MAX_STEP_NUMBER:
            raise CompareError(f"{path}:{number}: step {line.step} cannot follow step {previous}")
        if count == MAX_STEPS:
            raise CompareError(f"{path} has more than {MAX_STEPS:,} steps")
        previous = line.step
        yield line


def _load(name: str, folder: str, history: History, warn: Warn) -> Run:
    loss, val_loss, grad_norm, lr = Series(), Series(), Series(), Series()
    speeds = array("d")
    skipped = 0
    line = Metrics(step=0, loss=None)
    for line in read_metrics(folder, warn):
        for series, value in (
            (loss, line.loss),
            (val_loss, line.val_loss),
            (grad_norm, line.grad_norm),
            (lr, line.lr),
        ):
            if value is not msgspec.UNSET:
                series.add(line.step, math.nan if value is None else value)
        if line.tokens_per_s is not None:
            speeds.append(line.tokens_per_s)
        skipped += line.skipped
    return Run(
        name=name,
        folder=folder,
        phases=phases.resolve(history, loss.steps),
        may_hide_phases=history.may_hide_phases,
        stats_every=history.stats_every,
        loss=loss,
        val_loss=val_loss,
        grad_norm=grad_norm,
        lr=lr,
        tokens_per_s=statistics.median(speeds) if speeds else None,
        skipped=skipped,
        tokens=line.tokens,
        elapsed_s=line.elapsed_s,
    )


def load(arguments: Sequence[str], warn: Warn) -> list[Run]:
    """Each of `arguments` is the folder of a run, or a parent of such folders."""
    paths = folders.expand(arguments)
    # A mistyped folder is reported before any long file is read.
    histories = [_load_history(path) for path in paths]
    return [_load(*run, warn) for run in zip(folders.names(paths), paths, histories, strict=True)]
