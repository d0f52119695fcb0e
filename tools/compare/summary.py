"""Final losses, gaps and groups of seeds.

A figure is None where there is nothing to compute it from, and is not finite where a loss behind it
was not. Losses of different runs are only ever compared over the same steps.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from . import labels, phases
from .records import Warn
from .runs import Run


@dataclass
class Spread:
    mean: float
    min: float
    max: float
    stdev: float | None  # Of the sample, so None for one value.


@dataclass
class Row:
    run: Run
    group: int  # An index of `Summary.groups`.
    final_loss: float | None
    gap: float | None  # To the first run.
    partner: Run | None  # The other run of the first group that has the same `pair_key`.
    paired_gap: float | None


@dataclass
class Group:
    members: list[int]  # Indices of `Summary.rows`.
    last_step: int  # Where the steps behind `loss` end.
    loss: Spread | None
    pairs: int
    paired_gap: Spread | None


@dataclass
class Summary:
    last: int
    rows: list[Row]
    groups: list[Group]


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def relative_gap(loss: float, reference: float) -> float:
    if loss == reference:
        return 0.0
    return (loss - reference) / abs(reference) if reference else math.nan


def shared_steps(runs: Sequence[Run]) -> Iterator[tuple[int, list[float]]]:
    """Each step that all of `runs` have, with their losses, from the last step backwards."""
    shortest = min(runs, key=lambda run: run.last_step)
    for step in reversed(shortest.steps):
        places = [(run, bisect_left(run.steps, step)) for run in runs]
        if all(run.steps[place] == step for run, place in places):
            yield step, [run.losses[place] for run, place in places]


def _final_losses(runs: Sequence[Run], last: int) -> tuple[int, list[float]]:
    """The last shared step and each run's mean loss up to it, or 0 and nothing."""
    window = list(islice(shared_steps(runs), last))
    by_run = zip(*(losses for _, losses in window), strict=True)
    return window[0][0] if window else 0, [mean(losses) for losses in by_run]


def _gap(run: Run, reference: Run, last: int) -> float | None:
    _, losses = _final_losses([run, reference], last)
    return relative_gap(*losses) if losses else None


def _spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    if not all(map(math.isfinite, values)):
        return Spread(math.nan, math.nan, math.nan, math.nan)
    middle = mean(values)
    distance = math.hypot(*(value - middle for value in values))
    stdev = distance / math.sqrt(len(values) - 1) if len(values) > 1 else None
    return Spread(middle, min(values), max(values), stdev)


def _group(rows: Sequence[Row], index: int, last: int) -> Group:
    members = [number for number, row in enumerate(rows) if row.group == index]
    started = [rows[number].run for number in members if rows[number].run.steps]
    last_step, losses = _final_losses(started, last) if started else (0, [])
    gaps = [gap for number in members if (gap := rows[number].paired_gap) is not None]
    return Group(members, last_step, _spread(losses), len(gaps), _spread(gaps))


def _warn_if_different(
    runs: Sequence[Run], values: Sequence[object], message: str, warn: Warn
) -> None:
    names: dict[object, list[str]] = {}
    for run, value in zip(runs, values, strict=True):
        names.setdefault(value or "none", []).append(run.name)
    if len(names) > 1:
        parts = [
            f"{key} in {', '.join(some[:3])}" + (f" and {len(some) - 3} more" if some[3:] else "")
            for key, some in names.items()
        ]
        warn(message.format("; ".join(parts)))


def _check_phases(run: Run, warn: Warn) -> None:
    if run.may_hide_phases:
        warn(
            f"{run.name} ran with --resume before run.json recorded phases, "
            "so its earlier steps may have had other settings"
        )
    first, *later = run.phases
    if first.first_step > 1:
        warn(f"{run.name} has no record of its settings before step {first.first_step}")
    if later:
        warn(
            f"{run.name} was resumed with other settings, first at step {later[0].first_step}; "
            "it is grouped and paired only with runs whose phases start at the same steps"
        )


def _check(runs: Sequence[Run], warn: Warn) -> None:
    _warn_if_different(
        runs,
        labels.of_setting("data", [run.phases for run in runs]),
        "the training data differ ({}), so the losses are not comparable",
        warn,
    )
    validated = [run for run in runs if any(phase.settings["val_data"] for phase in run.phases)]
    _warn_if_different(
        validated,
        labels.of_setting("val_data", [run.phases for run in validated]),
        "the validation data differ ({})",
        warn,
    )
    _warn_if_different(
        runs,
        [len(run.steps) for run in runs],
        "the step counts differ ({}); gaps and spreads compare runs over the same steps, "
        "the last that they share",
        warn,
    )
    for run in runs:
        _check_phases(run, warn)
        if not run.steps:
            warn(f"{run.name} has no steps yet, and counts in no gap or spread")
        elif run.unfinished:
            warn(f"{run.name} is unfinished, at step {run.last_step} of {run.settings['steps']}")
        if count := sum(map(math.isnan, run.losses)):
            first = next(
                s for s, loss in zip(run.steps, run.losses, strict=True) if math.isnan(loss)
            )
            warn(
                f"{run.name} has a loss that is not finite in {count} of its steps, first in step "
                f"{first}; no mean over such a step is given"
            )


def summarise(runs: Sequence[Run], last: int, warn: Warn) -> Summary:
    _check(runs, warn)
    groups: dict[str, int] = {}
    first_group: dict[str, Run] = {}
    rows = []
    for run in runs:
        key = phases.group_key(run.phases)
        rows.append(
            Row(
                run=run,
                group=groups.setdefault(key, len(groups)),
                final_loss=mean(run.losses[-last:]) if run.steps else None,
                gap=_gap(run, runs[0], last),
                partner=None,
                paired_gap=None,
            )
        )
        if rows[-1].group == 0:
            first_group.setdefault(phases.pair_key(run.phases), run)
    for row in rows:
        partner = first_group.get(phases.pair_key(row.run.phases))
        if partner is not None and partner is not row.run:
            row.partner = partner
            row.paired_gap = _gap(row.run, partner, last)
    return Summary(last, rows, [_group(rows, index, last) for index in groups.values()])
