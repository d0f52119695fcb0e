"""The data that page.js draws. Its size is bounded, however long the runs are."""

import math
import os
from collections.abc import Iterable, Sequence

from . import fp8_stats
from .labels import of_names, printable
from .records import Warn
from .runs import Run
from .summary import Summary, mean, relative_gap, shared_steps

MAX_CURVE_BUCKETS = 500
# Of tensors and buckets of steps, shared by all runs. A cell takes up to about 30 bytes.
MAX_CELLS = 750_000

# Scales are rounded to FP32, so an amax that sits on its limit may seem just above it.
_ROUNDING = 1 + 1e-6

Json = dict[str, object]


def _label(name: str) -> str:
    """The name as plotly text, in which tags, entities and %{...} would otherwise be obeyed."""
    return "".join(f"&#{ord(c)};" if c in "&<>%$" else c for c in name)


def _rounded(value: float, digits: int) -> float | None:
    value = float(f"{value:.{digits}g}")
    if not math.isfinite(value):
        return None
    return value or 0  # Most shares are zero, and "0" is shorter than "0.0".


def _spans(count: int) -> list[range]:
    width = max(1, math.ceil(count / MAX_CURVE_BUCKETS))
    return [range(start, min(start + width, count)) for start in range(0, count, width)]


def _loss_curve(run: Run) -> Json:
    """Keeps both ends, and the lowest and highest loss of each bucket at their own steps."""
    kept = {0, len(run.steps) - 1} if run.steps else set()
    not_finite: list[int] = []
    for span in _spans(len(run.steps)):
        finite = [i for i in span if not math.isnan(run.losses[i])]
        if finite:
            loss = run.losses.__getitem__
            kept |= {min(finite, key=loss), max(finite, key=loss)}
        else:
            kept.add(span.start)
        if len(finite) < len(span):
            not_finite.append(next(run.steps[i] for i in span if math.isnan(run.losses[i])))
    return {
        "steps": [run.steps[i] for i in sorted(kept)],
        "values": [_rounded(run.losses[i], 6) for i in sorted(kept)],
        "not_finite": not_finite,
    }


def _gap_curve(run: Run, reference: Run, last: int) -> Json:
    """The table's gap as it stood at each step, so the curve ends at the table's figure."""
    steps, own, other = [], [], []
    for step, losses in shared_steps([run, reference]):
        steps.append(step)
        own.append(losses[0])
        other.append(losses[1])

    # The lists run backwards, so a window starts at its last step.
    def gap_at(index: int) -> float:
        return relative_gap(mean(own[index : index + last]), mean(other[index : index + last]))

    # A bucket also keeps the step at which the losses are furthest apart, so a spike survives.
    kept = set()
    for span in _spans(len(steps)):
        kept |= {span.start, max(span, key=lambda index: abs(own[index] - other[index]))}
    indices = sorted(kept, reverse=True)
    return {
        "steps": [steps[index] for index in indices],
        "values": [_rounded(gap_at(index), 4) for index in indices],
    }


def _series(values: Iterable[float], digits: int) -> list[float | None]:
    return [None if value < 0 else _rounded(value, digits) for value in values]


def _grid(grid: fp8_stats.Grid) -> Json:
    return {
        "width": grid.width,
        "last_step": grid.last_step,
        "tensors": [
            {
                "name": printable(name),
                "label": _label(printable(name)),
                "format": tensor.format,
                "amax": _series(tensor.amax, 4),
                "limit": _series(tensor.limit, 4),
                "over": [i for i, excess in enumerate(tensor.excess) if excess > _ROUNDING],
                "not_finite": sorted(tensor.not_finite),
                "saturated": _series(tensor.saturated, 2),
                "underflowed": _series(tensor.underflowed, 2),
            }
            for name, tensor in grid.tensors.items()
        ],
    }


def fp8_files(runs: Sequence[Run]) -> dict[str, str]:
    """The path of each fp8.jsonl, by the name of its run."""
    paths = {run.name: os.path.join(run.folder, "fp8.jsonl") for run in runs}
    return {name: path for name, path in paths.items() if os.path.lexists(path)}


def collect(summary: Summary, warn: Warn) -> list[Json]:
    """One entry for each run. `name` is plain text, and `label` is escaped for plotly."""
    first = summary.rows[0].run
    files = fp8_files([row.run for row in summary.rows])
    entries: list[Json] = []
    names = of_names([row.run.name for row in summary.rows])
    for row, name in zip(summary.rows, names, strict=True):
        run = row.run
        grid = None
        if run.name in files:
            grid = fp8_stats.read(files[run.name], MAX_CELLS // len(files), warn)
        entries.append(
            {
                "name": printable(run.name),
                "label": _label(name),
                "group": row.group,
                "loss": _loss_curve(run),
                "gap": None if run is first else _gap_curve(run, first, summary.last),
                "paired_gap": _gap_curve(run, row.partner, summary.last) if row.partner else None,
                "fp8": _grid(grid) if grid and grid.tensors else None,
            }
        )
    return entries
