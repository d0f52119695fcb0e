"""The summary as tables of printable text, for the terminal and the page."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from . import labels
from .differences import Differences, group_labels
from .labels import MISSING, printable
from .summary import Figures, GroupFigures, Row, Spread, Summary
from .worst import Suspect

_NOT_FINITE = "non-finite"


class Need(Enum):
    """When a column must stay in a table that is too wide."""

    ALWAYS = auto()
    IF_IT_VARIES = auto()  # Otherwise a note can give its value.
    IF_IT_FITS = auto()


@dataclass
class Column:
    title: str
    cells: list[str]
    numeric: bool = True
    need: Need = Need.ALWAYS
    topic: str = ""  # A table that is split keeps neighbours of one topic together.


@dataclass
class Table:
    title: str
    columns: list[Column]  # The first names the rows.
    notes: list[str]
    headings: dict[int, str] = field(default_factory=dict)  # By the row that they precede.

    def lines(self) -> list[tuple[str, ...]]:
        """The titles, then the rows."""
        return list(zip(*([column.title, *column.cells] for column in self.columns), strict=True))


@dataclass
class Report:
    reference: str  # A sentence.
    groups: Table | None  # If some runs differ only by seed.
    runs: Table
    tensors: Table | None


def _number(value: float | None, form: str) -> str:
    if value is None:
        return MISSING
    if not math.isfinite(value):
        return _NOT_FINITE
    return format(value, form if abs(value) < 1e9 else ".2e")


def _gap(value: float | None) -> str:
    return _number(value, "+.0%" if value and abs(value) >= 10 else "+.2%")


def _loss(value: float | None) -> str:
    return _number(value, ".4f")


def _share(value: float | None) -> str:
    if value == 0:
        return "0"
    return "<0.001%" if value and value < 1e-5 else _number(value, ".3%")


def _range(spread: Spread | None, form: Callable[[float], str]) -> str:
    if spread is None or spread.stdev is None or not math.isfinite(spread.min):
        return MISSING
    return f"{form(spread.min)} to {form(spread.max)}"


def _about(topic: str, columns: list[Column]) -> list[Column]:
    for column in columns:
        column.topic = topic
    return columns


def _run_figures(summary: Summary, figures: Sequence[Figures], loss: str, gap: str) -> list[Column]:
    columns = [
        Column(loss, [_loss(own.final) for own in figures]),
        Column(gap, [_gap(own.gap) for own in figures]),
    ]
    if summary.grouped and any(row.partner for row in summary.rows):
        if all(row.partner or row.group == 0 for row in summary.rows):
            columns[1].need = Need.IF_IT_FITS
        columns.append(Column(f"paired {gap}", [_gap(f.paired_gap) for f in figures]))
    return columns


def _run_table(summary: Summary, group_names: Sequence[str]) -> Table:
    """Where runs are grouped, a heading gives the settings of each group in place of columns."""
    rows = sorted(summary.rows, key=lambda row: row.group)
    runs = [row.run for row in rows]
    shown = Differences(runs)
    columns = [Column("run", [printable(run.name) for run in runs], numeric=False)]
    for key in shown.keys:
        if not summary.grouped:
            columns.append(Column(labels.title(key), shown.cells(key), shown.is_numeric(key)))
        elif key == "seed":
            columns.append(Column(key, shown.cells(key), need=Need.IF_IT_FITS))
    first_steps = [str(run.phases[0].first_step) for run in runs]
    if set(first_steps) != {"1"}:
        columns.append(Column("first step", first_steps))
    steps = [f"{r.last_step}/{r.settings['steps']}" if r.unfinished else r.last_step for r in runs]
    train = [
        Column("steps", [str(count) for count in steps], need=Need.IF_IT_VARIES),
        *_run_figures(summary, [row.train for row in rows], "final loss", "gap"),
    ]
    columns += _about("train", train)
    notes = [f"final loss: the mean of the last {summary.last} steps."]
    if any(run.val_loss.steps for run in runs):
        val = _run_figures(summary, [row.val for row in rows], "val loss", "val gap")
        columns += _about("val", val)
        notes[0] += " val loss: the last evaluation."
    columns += [
        Column("tokens/s", [_number(run.tokens_per_s, ",.0f") for run in runs]),
        Column("skipped", [str(run.skipped) for run in runs], need=Need.IF_IT_VARIES),
    ]
    table = Table("Runs", columns, notes + shown.recipe_notes())
    if summary.grouped:
        indices = [row.group for row in rows]
        table.headings = {indices.index(group): name for group, name in enumerate(group_names)}
    return table


def _group_figures(summary: Summary, figures: Sequence[GroupFigures], val: str) -> list[Column]:
    """`val` goes into the titles: "val " for the validation loss, and else nothing."""
    losses = [own.loss for own in figures]
    columns = [
        Column(f"mean {val}loss", [_loss(loss.mean if loss else None) for loss in losses]),
        Column("min to max", [_range(loss, _loss) for loss in losses], need=Need.IF_IT_FITS),
        Column("stdev", [_loss(loss.stdev if loss else None) for loss in losses]),
    ]
    if any(own.pairs for own in figures):
        gaps = [own.paired_gap for own in figures]
        sizes = [len(group.members) for group in summary.groups]
        if any(0 < own.pairs < size for own, size in zip(figures, sizes, strict=True)):
            columns.append(Column("pairs", [str(own.pairs) for own in figures]))
        columns += [
            Column(f"paired {val}gap", [_gap(g.mean if g else None) for g in gaps]),
            Column("min to max", [_range(gap, _gap) for gap in gaps]),
        ]
    return columns


def _group_table(summary: Summary, group_names: Sequence[str]) -> Table:
    groups = summary.groups
    train = [
        Column("runs", [str(len(group.members)) for group in groups], need=Need.IF_IT_VARIES),
        Column("steps", [str(group.train.last_step) for group in groups], need=Need.IF_IT_VARIES),
        *_group_figures(summary, [group.train for group in groups], ""),
    ]
    columns = [Column("group", list(group_names), numeric=False), *_about("train", train)]
    if any(group.val.loss for group in groups):
        val = _group_figures(summary, [group.val for group in groups], "val ")
        if any(group.val.last_step not in (0, group.train.last_step) for group in groups):
            val.insert(0, Column("val step", [str(g.val.last_step or MISSING) for g in groups]))
        columns += _about("val", val)
    notes = ["A group holds the runs that differ only by seed."]
    if any(group.train.pairs for group in groups):
        notes.append("paired gap: to the run of the reference's group that has the same seed.")
    return Table("Groups", columns, notes)


def run_with_gap(summary: Summary, row: Row) -> str:
    """As in "nvfp4-1, paired gap +2.10%"."""
    name = printable(row.run.name)
    if row is summary.rows[0] or row.nearest_gap is None:
        return name
    paired = "paired " if row.partner and summary.grouped else ""
    return f"{name}, {paired}gap {_gap(row.nearest_gap)}"


def tensor_columns(suspects: Sequence[Suspect]) -> list[Column]:
    figures = [
        Column("format", ["/".join(own.formats) for own in suspects], False, Need.IF_IT_FITS),
        Column("SNR dB", [_number(own.snr_db, ".1f") for own in suspects]),
        Column("underflow", [_share(own.underflowed) for own in suspects]),
        Column("saturation", [_share(own.saturated) for own in suspects]),
    ]
    names = [printable(own.tensor) for own in suspects]
    return [Column("tensor", names, numeric=False), *_about("figures", figures)]


def _tensor_table(summary: Summary, worst: Mapping[str, Sequence[Suspect]]) -> Table:
    rows = {row.run.name: row for row in summary.rows}
    listed: list[Suspect] = []
    headings = {}
    for name, suspects in worst.items():
        headings[len(listed)] = run_with_gap(summary, rows[name])
        listed += suspects
    notes = [
        "Each run's worst by SNR, by underflow and by saturation, as means over its steps. "
        "The most damaged come first. --worst=N lists N by each measure."
    ]
    return Table("Worst tensors", tensor_columns(listed), notes, headings)


def build(summary: Summary, worst: Mapping[str, Sequence[Suspect]]) -> Report:
    """`worst` has the worst tensors of runs, by the name of the run and in the order to show."""
    names = group_labels(summary)
    return Report(
        reference=f"Gaps are to the reference, which is {printable(summary.rows[0].run.name)}.",
        groups=_group_table(summary, names) if summary.grouped else None,
        runs=_run_table(summary, names),
        tensors=_tensor_table(summary, worst) if worst else None,
    )
