"""The summary as tables of printable text, for the terminal and the page."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from . import labels, settings
from .labels import MISSING, printable
from .phases import Phase, changes
from .runs import Run
from .summary import Spread, Summary

_NOT_FINITE = "non-finite"


@dataclass
class Column:
    title: str
    cells: list[str]
    numeric: bool = True


@dataclass
class Table:
    columns: list[Column]
    notes: list[str]

    def lines(self) -> list[tuple[str, ...]]:
        """The titles, then the rows."""
        return list(zip(*([column.title, *column.cells] for column in self.columns), strict=True))


def _title(key: str) -> str:
    return (
        "planned steps" if key == "steps" else labels.shorten(printable(key.removeprefix("fp8.")))
    )


def _number(value: float | None, form: str) -> str:
    if value is None:
        return MISSING
    if not math.isfinite(value):
        return _NOT_FINITE
    return format(value, form if abs(value) < 1e9 else ".2e")


def _range(spread: Spread | None, form: str) -> str:
    if spread is None or spread.stdev is None or not math.isfinite(spread.min):
        return MISSING
    return f"{_number(spread.min, form)} to {_number(spread.max, form)}"


def _setting_columns(runs: Sequence[Run], shown: settings.Columns) -> dict[str, Column]:
    """By key. `shown` has the values of every phase of every run, in order."""
    values = iter(shown.values)
    phases = [[Phase(phase.first_step, next(values)) for phase in run.phases] for run in runs]
    replanned = any(len(changes(run.phases, "steps")) > 1 for run in runs)
    columns = {}
    for key in shown.keys + ["steps"] * replanned:
        numeric = all(type(own.get(key, 0)) in (int, float) for own in shown.values)
        columns[key] = Column(_title(key), labels.of_setting(key, phases), numeric)
    first_steps = [str(run.phases[0].first_step) for run in runs]
    if set(first_steps) != {"1"}:
        columns["first_step"] = Column("first step", first_steps)
    return columns


def _recipe_notes(shown: settings.Columns) -> list[str]:
    recipes: dict[str, list[str]] = {}
    for recipe, implied in shown.by_recipe.items():
        text = " ".join(f"{_title(key)}={labels.setting(value)}" for key, value in implied.items())
        recipes.setdefault(text, []).append(printable(recipe))
    return [f"{', '.join(names)}: {text}" for text, names in recipes.items()]


def _run_table(summary: Summary, by_key: dict[str, Column], grouped: bool) -> Table:
    rows = summary.rows
    runs = [row.run for row in rows]
    steps = [f"{r.last_step}/{r.settings['steps']}" if r.unfinished else r.last_step for r in runs]
    columns = [
        Column("run", [printable(run.name) for run in runs], numeric=False),
        *by_key.values(),
        Column("steps", [str(count) for count in steps]),
        Column("final loss", [_number(row.final_loss, ".4f") for row in rows]),
        Column("gap", [_number(row.gap, "+.2%") for row in rows]),
    ]
    notes = [f"final loss: the mean of the last {summary.last} steps. gap: to the first run."]
    if grouped and any(row.partner for row in rows):
        columns.append(Column("paired gap", [_number(row.paired_gap, "+.2%") for row in rows]))
        notes.append("paired gap: to the run with the first run's settings and the same seed.")
    columns.append(Column("tokens/s", [_number(run.tokens_per_s, ",.0f") for run in runs]))
    columns.append(Column("skipped", [str(run.skipped) for run in runs]))
    return Table(columns, notes)


def _group_table(summary: Summary, by_key: dict[str, Column]) -> Table:
    groups = summary.groups
    firsts = [group.members[0] for group in groups]
    columns = [
        Column(column.title, [column.cells[index] for index in firsts], column.numeric)
        for key, column in by_key.items()
        if key != "seed"
    ]
    distinct = {tuple(column.cells[row] for column in columns) for row in range(len(groups))}
    if len(distinct) < len(groups):
        names = [printable(summary.rows[index].run.name) for index in firsts]
        columns.insert(0, Column("group of", names, numeric=False))
    losses = [group.loss for group in groups]
    columns += [
        Column("runs", [str(len(group.members)) for group in groups]),
        Column("steps", [str(group.last_step) for group in groups]),
        Column("mean loss", [_number(loss.mean if loss else None, ".4f") for loss in losses]),
        Column("min to max", [_range(loss, ".4f") for loss in losses]),
        Column("stdev", [_number(loss.stdev if loss else None, ".4f") for loss in losses]),
    ]
    if any(group.pairs for group in groups):
        gaps = [group.paired_gap for group in groups]
        if any(0 < group.pairs < len(group.members) for group in groups):
            columns.append(Column("pairs", [str(group.pairs) for group in groups]))
        columns += [
            Column("paired gap", [_number(gap.mean if gap else None, "+.2%") for gap in gaps]),
            Column("min to max", [_range(gap, "+.2%") for gap in gaps]),
        ]
    return Table(columns, ["Each row holds the runs that differ only by seed."])


def build(summary: Summary) -> list[Table]:
    """The runs and, if some differ only by seed, their groups."""
    runs = [row.run for row in summary.rows]
    shown = settings.columns([phase.settings for run in runs for phase in run.phases])
    by_key = _setting_columns(runs, shown)
    grouped = len(summary.groups) < len(runs)
    table = _run_table(summary, by_key, grouped)
    table.notes += _recipe_notes(shown)
    return [table, _group_table(summary, by_key)] if grouped else [table]


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def _as_text(table: Table) -> str:
    widths = [max(map(_width, [column.title, *column.cells])) for column in table.columns]
    lines = []
    for line in table.lines():
        cells = []
        for cell, column, width in zip(line, table.columns, widths, strict=True):
            padding = " " * (width - _width(cell))
            cells.append(padding + cell if column.numeric else cell + padding)
        lines.append("  ".join(cells))
    return "\n".join([*lines, "", *table.notes, ""])


def as_text(tables: Sequence[Table]) -> str:
    return "\n".join(map(_as_text, tables))
