"""Final losses, gaps and groups of seeds.

A figure is None where there is nothing to compute it from, and is not finite where a loss behind it
was not. Losses of different runs are only ever compared over the same steps. The final
training loss is a mean over the last steps, and the final validation loss is the last evaluation.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from . import labels, phases
from .records import Warn
from .runs import Run
from .series import Series, aligned, mean, relative_gap


@dataclass
class Spread:
    mean: float
    min: float
    max: float
    stdev: float | None  # Of the sample, so None for one value.


@dataclass
class Figures:
    """Of a run's training loss, or of its validation loss."""

    final: float | None
    gap: float | None  # To the first run.
    paired_gap: float | None


@dataclass
class Row:
    run: Run
    group: int  # An index of `Summary.groups`.
    partner: Run | None  # The other run of the first group that has the same `pair_key`.
    train: Figures
    val: Figures

    @property
    def nearest_gap(self) -> float | None:
        """The paired gap in training loss where there is a partner, and else the plain gap."""
        return self.train.paired_gap if self.partner else self.train.gap


@dataclass
class GroupFigures:
    last_step: int  # Where the steps behind `loss` end.
    loss: Spread | None
    pairs: int
    paired_gap: Spread | None


@dataclass
class Group:
    members: list[int]  # Indices of `Summary.rows`.
    train: GroupFigures
    val: GroupFigures


@dataclass
class Summary:
    last: int
    rows: list[Row]
    groups: list[Group]

    @property
    def grouped(self) -> bool:
        return len(self.groups) < len(self.rows)

    def worst_first(self) -> list[Row]:
        """Runs whose final loss is not finite, and then the others from the largest gap down."""

        def badness(row: Row) -> float:
            if row.train.final is not None and not math.isfinite(row.train.final):
                return math.inf
            # A plain gap within the first group is the seed's doing, as a paired gap is not.
            if row.group == 0 and len(self.groups) > 1:
                return 0
            gap = row.nearest_gap
            return -math.inf if gap is None or math.isnan(gap) else gap

        return sorted(self.rows, key=badness, reverse=True)


def _final_losses(losses: Sequence[Series], last: int) -> tuple[int, list[float]]:
    """The last shared step and each run's mean loss up to it, or 0 and nothing."""
    steps, values = aligned(losses)
    return (steps[-1], [mean(own[-last:]) for own in values]) if steps else (0, [])


def _gap(loss: Series, reference: Series, last: int) -> float | None:
    _, losses = _final_losses([loss, reference], last)
    return relative_gap(*losses) if losses else None


def _figures(
    loss_of: Callable[[Run], Series], last: int, run: Run, first: Run, partner: Run | None
) -> Figures:
    loss = loss_of(run)
    return Figures(
        final=mean(loss.values[-last:]) if loss.steps else None,
        gap=_gap(loss, loss_of(first), last),
        paired_gap=_gap(loss, loss_of(partner), last) if partner else None,
    )


def _spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    if not all(map(math.isfinite, values)):
        return Spread(math.nan, math.nan, math.nan, math.nan)
    middle = mean(values)
    distance = math.hypot(*(value - middle for value in values))
    stdev = distance / math.sqrt(len(values) - 1) if len(values) > 1 else None
    return Spread(middle, min(values), max(values), stdev)


def _group_figures(members: Sequence[tuple[Series, Figures]], last: int) -> GroupFigures:
    last_step, losses = _final_losses([loss for loss, _ in members if loss.steps], last)
    gaps = [own.paired_gap for _, own in members if own.paired_gap is not None]
    return GroupFigures(last_step, _spread(losses), len(gaps), _spread(gaps))


def _group(rows: Sequence[Row], index: int, last: int) -> Group:
    members = [number for number, row in enumerate(rows) if row.group == index]
    own = [rows[number] for number in members]
    return Group(
        members,
        train=_group_figures([(row.run.loss, row.train) for row in own], last),
        val=_group_figures([(row.run.val_loss, row.val) for row in own], last=1),
    )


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
        for what, loss in (("loss", run.loss), ("validation loss", run.val_loss)):
            if steps := loss.not_finite():
                warn(
                    f"{run.name} has a {what} that is not finite in {len(steps)} of its steps, "
                    f"first in step {steps[0]}; no mean over such a step is given"
                )


def summarise(runs: Sequence[Run], last: int, warn: Warn) -> Summary:
    _check(runs, warn)
    groups: dict[str, int] = {}
    first_group: dict[str, Run] = {}
    indices = [groups.setdefault(phases.group_key(run.phases), len(groups)) for run in runs]
    for run, group in zip(runs, indices, strict=True):
        if group == 0:
            first_group.setdefault(phases.pair_key(run.phases), run)
    rows = []
    for run, group in zip(runs, indices, strict=True):
        match = first_group.get(phases.pair_key(run.phases))
        partner = None if match is run else match
        train = _figures(lambda run: run.loss, last, run, runs[0], partner)
        val = _figures(lambda run: run.val_loss, 1, run, runs[0], partner)
        rows.append(Row(run, group, partner, train, val))
    return Summary(last, rows, [_group(rows, index, last) for index in groups.values()])
