"""Writes runs as TensorBoard event files, each in a new folder."""

import math
import os
import tempfile
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby

import msgspec

from . import curves, fp8_stats
from .labels import printable
from .records import CompareError
from .runs import Run, read_metrics
from .summary import Row, Summary
from .worst import Suspect

_FILE_NAME = "events.out.tfevents.0.shard8"  # TensorBoard looks for "tfevents".
_TAGS = {
    "loss": "loss/train",
    "val_loss": "loss/validation",
    "grad_norm": "optimizer/grad_norm",
    "lr": "optimizer/lr",
    "skipped": "optimizer/skipped",
    "tokens_per_s": "progress/tokens_per_s",
    "tokens": "progress/tokens",
    "elapsed_s": "progress/elapsed_s",
}
_WORST_OF = {"snr_db": min, "underflowed": max, "saturated": max}

_Scalars = tuple[int, dict[str, float]]  # A step, and its values by tag.


def _ignore(warning: str) -> None:
    """The files are read for the second time here, so their warnings have been given."""


def _folder_name(run: Run) -> str:
    """One part of a path, whatever the run is called."""
    return run.name.replace("%", "%25").replace("/", "%2F")


class _Clock:
    """When each step ended. A run that did not record it gets the time of its folder."""

    def __init__(self, run: Run) -> None:
        self._steps = array("q")
        self._times = array("d")
        self._fallback = os.path.getmtime(run.folder)

    def add(self, step: int, time: float) -> None:
        self._steps.append(step)
        self._times.append(time)

    def at(self, step: int) -> float:
        if not self._times:
            return self._fallback
        return self._times[min(bisect_left(self._steps, step), len(self._times) - 1)]


def _metrics(run: Run, clock: _Clock) -> Iterator[_Scalars]:
    """Sets `clock` on the way."""
    for line in read_metrics(run.folder, _ignore):
        if line.time is not None:
            clock.add(line.step, line.time)
        scalars = {}
        for key, tag in _TAGS.items():
            value = getattr(line, key)
            if value is None and not tag.startswith("progress/"):
                scalars[tag] = math.nan
            elif value is not None and value is not msgspec.UNSET:
                scalars[tag] = float(value)
        yield line.step, scalars


def _gaps(summary: Summary, row: Row) -> Iterator[_Scalars]:
    run = row.run
    references = {
        "gap": summary.rows[0].run,
        "paired_gap": row.partner if summary.grouped else None,
    }
    for kind, other in references.items():
        if other is None or other is run:
            continue
        for tag, curve in (
            ("train", curves.of_gaps([(run.loss, other.loss)], summary.last)),
            ("validation", curves.of_gaps([(run.val_loss, other.val_loss)], last=1)),
        ):
            for step, (gap,) in zip(curve.steps, curve.values, strict=True):
                yield step, {f"{kind}/{tag}": gap}


def _tensors(run: Run, suspects: Sequence[Suspect]) -> Iterator[_Scalars]:
    """The worst value of any tensor, and those of `suspects`. All would be thousands of charts."""
    names = {suspect.tensor for suspect in suspects}
    lines = (line for _, line in fp8_stats.read_stats(fp8_stats.path_of(run), _ignore))
    for step, of_step in groupby(lines, key=lambda line: line.step):
        scalars: dict[str, float] = {}
        for line in of_step:
            for key, worse in _WORST_OF.items():
                if (value := getattr(line, key)) is None:
                    continue
                scalars[f"worst/{key}"] = worse(value, scalars.get(f"worst/{key}", value))
                if line.tensor in names:
                    scalars[f"{key}/{printable(line.tensor)}"] = value
        yield step, scalars


def _write_run(path: str, summary: Summary, row: Row, suspects: Sequence[Suspect] | None) -> None:
    # Here, so that only --tensorboard waits for these imports.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    clock = _Clock(row.run)
    tensors = () if suspects is None else _tensors(row.run, suspects)
    # TensorBoard's EventFileWriter would write from a thread, whose errors are not reported here.
    with open(path, "xb") as file:
        writer = RecordWriter(file)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for step, scalars in chain(_metrics(row.run, clock), _gaps(summary, row), tensors):
            event = Event(step=step, wall_time=clock.at(step))
            for tag, value in scalars.items():
                event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())


def check_destination(folder: str, runs: Sequence[Run]) -> None:
    """A second file for a run would make TensorBoard draw each of its steps twice."""
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise CompareError(f"{folder} is not a folder; give --tensorboard a new folder")
    for run in runs:
        if os.path.lexists(path := os.path.join(folder, _folder_name(run))):
            raise CompareError(f"{path} already exists; give --tensorboard a new folder")


def write(folder: str, summary: Summary, worst: Mapping[str, Sequence[Suspect]]) -> None:
    """`worst` has the name of each run with FP8 statistics. No run appears until all are whole."""
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".compare-", dir=folder) as draft:
            names = [_folder_name(row.run) for row in summary.rows]
            for name, row in zip(names, summary.rows, strict=True):
                os.mkdir(os.path.join(draft, name))
                path = os.path.join(draft, name, _FILE_NAME)
                _write_run(path, summary, row, worst.get(row.run.name))
            for name in names:
                os.rename(os.path.join(draft, name), os.path.join(folder, name))
    except OSError as error:
        raise CompareError(f"cannot write events in {folder}: {error.strerror}") from error
