"""The data that the page's scripts draw. Its size is bounded, however long the runs are."""

import math
from collections.abc import Iterable, Mapping, Sequence

from . import curves, tables, worst
from .differences import group_labels
from .fp8_stats import Grid, snr_db
from .labels import of_names, printable
from .runs import Run
from .series import mean
from .summary import Row, Summary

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


def _curve(curve: curves.Curve, digits: int) -> Json | None:
    """The mean, and for several runs the band from the lowest to the highest."""
    if not curve.steps:
        return None
    means = [_rounded(mean(values), digits) for values in curve.values]
    entry: Json = {"steps": curve.steps, "values": means}
    if len(curve.values[0]) > 1:
        for key, edge in (("low", min), ("high", max)):
            entry[key] = [
                None if middle is None else _rounded(edge(values), digits)
                for middle, values in zip(means, curve.values, strict=True)
            ]
    if curve.not_finite:
        entry["not_finite"] = curve.not_finite
    return entry


def _curves(summary: Summary, rows: Sequence[Row]) -> Json:
    """Of one run, or of the runs of a group."""
    first = summary.rows[0].run
    runs = [row.run for row in rows]
    entry: Json = {
        "loss": _curve(curves.of_values([run.loss for run in runs]), 6),
        "val_loss": _curve(curves.of_values([run.val_loss for run in runs]), 6),
        "grad_norm": _curve(curves.of_values([run.grad_norm for run in runs]), 4),
        "lr": _curve(curves.of_values([run.lr for run in runs]), 4),
    }
    references: dict[str, list[tuple[Run, Run]]] = {
        "": [(run, first) for run in runs if len(runs) > 1 or run is not first],
        "paired_": [(row.run, row.partner) for row in rows if row.partner],
    }
    for kind, pairs in references.items():
        train = [(run.loss, other.loss) for run, other in pairs]
        val = [(run.val_loss, other.val_loss) for run, other in pairs]
        entry[f"{kind}gap"] = _curve(curves.of_gaps(train, summary.last), 4)
        entry[f"{kind}val_gap"] = _curve(curves.of_gaps(val, last=1), 4)
    return entry


def _columns(grid: Grid, every: int) -> list[int]:
    """The buckets to draw. A record also stands for the steps that --fp8_stats_every skipped."""
    columns: list[int] = []
    record = grid.buckets - 1
    for bucket in reversed(range(grid.buckets)):
        if bucket in grid.filled:
            record = bucket
        if bucket == record or (record - bucket) * grid.width >= every:
            columns.append(bucket)
    return columns[::-1]


def _grid(grid: Grid, run: Run) -> Json:
    columns = _columns(grid, run.stats_every)

    def series(values: Sequence[float], digits: int) -> list[float | None]:
        return [None if values[b] < 0 else _rounded(values[b], digits) for b in columns]

    def places(flags: Iterable[bool]) -> list[int]:
        return [place for place, flag in enumerate(flags) if flag]

    suspects = worst.of_run(grid, worst.USUAL_COUNT)
    order = {name: index for index, name in enumerate(grid.tensors)}
    return {
        "width": grid.width,
        "ends": [min((bucket + 1) * grid.width, grid.last_step) for bucket in columns],
        "last_step": max(grid.last_step, run.last_step),
        "worst": [order[suspect.tensor] for suspect in suspects],
        "worst_table": tables.Table("", tables.tensor_columns(suspects), []).lines(),
        "tensors": [
            {
                "name": printable(name),
                "label": _label(printable(name)),
                "format": "/".join(tensor.formats),
                "amax": series(tensor.amax, 4),
                "limit": series(tensor.limit, 4),
                "over": places(tensor.excess[b] > _ROUNDING for b in columns),
                "not_finite": places(b in tensor.not_finite for b in columns),
                "saturated": series(tensor.saturated, 2),
                "underflowed": series(tensor.underflowed, 2),
                "snr_db": [
                    round(snr_db(tensor.noise[b]), 1) if tensor.noise[b] > 0 else None
                    for b in columns
                ],
            }
            for name, tensor in grid.tensors.items()
        ],
    }


def collect(summary: Summary, grids: Mapping[str, Grid]) -> Json:
    """A `name` or `choice` is plain text, and a `label` is escaped for plotly."""
    rows = summary.rows
    runs = [
        {
            "name": printable(row.run.name),
            "label": _label(name),
            "choice": tables.run_with_gap(summary, row),
            "group": row.group,
            **_curves(summary, [row]),
            "fp8": _grid(grids[row.run.name], row.run) if row.run.name in grids else None,
        }
        for row, name in zip(rows, of_names([row.run.name for row in rows]), strict=True)
    ]
    names = group_labels(summary) if summary.grouped else []
    groups = [
        {
            "name": name,
            "label": _label(short),
            "group": index,
            **_curves(summary, [row for row in rows if row.group == index]),
        }
        for index, (name, short) in enumerate(zip(names, of_names(names), strict=True))
    ]
    order = {row.run.name: index for index, row in enumerate(rows)}
    worst_first = [order[row.run.name] for row in summary.worst_first()]
    return {"runs": runs, "groups": groups, "worst_first": worst_first}
