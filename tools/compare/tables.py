"""The summary as tables of printable text, for the terminal and the page."""

import json
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from . import settings
from .summary import Spread, Summary

_MAX_SETTING_WIDTH = 48
_MISSING = "-"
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


def printable(text: str) -> str:
    """Spells out control and invisible characters, as in \\x1b."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, width: int) -> str:
    """Cuts from the middle, since similar names tend to differ at an end."""
    keep = (width - 3) // 2
    return text if len(text) <= width else f"{text[:keep]}...{text[-keep:]}"


def _setting(value: object) -> str:
    if value is None or value == "" or value == []:
        return _MISSING
    if isinstance(value, list):
        return ",".join(map(_setting, value))
    if isinstance(value, dict):
        return ":".join(map(_setting, value.values()))
    return printable(value) if isinstance(value, str) else json.dumps(value)


def _title(key: str) -> str:
    return shorten(printable(key.removeprefix("fp8.")), _MAX_SETTING_WIDTH)


def _number(value: float | None, form: str) -> str:
    if value is None:
        return _MISSING
    if not math.isfinite(value):
        return _NOT_FINITE
    return format(value, form if abs(value) < 1e9 else ".2e")


def _range(spread: Spread | None, form: str) -> str:
    if spread is None or spread.stdev is None or not math.isfinite(spread.min):
        return _MISSING
    return f"{_number(spread.min, form)} to {_number(spread.max, form)}"


def _setting_columns(keys: Sequence[str], runs: Sequence[settings.Settings]) -> list[Column]:
    return [
        Column(
            _title(key),
            [shorten(_setting(run.get(key)), _MAX_SETTING_WIDTH) for run in runs],
            numeric=all(type(run.get(key, 0)) in (int, float) for run in runs),
        )
        for key in keys
    ]


def _recipe_notes(shown: settings.Columns) -> list[str]:
    recipes: dict[str, list[str]] = {}
    for recipe, implied in shown.by_recipe.items():
        text = " ".join(f"{_title(key)}={_setting(value)}" for key, value in implied.items())
        recipes.setdefault(text, []).append(printable(recipe))
    return [f"{', '.join(names)}: {text}" for text, names in recipes.items()]


def _run_table(summary: Summary, shown: settings.Columns, grouped: bool) -> Table:
    rows = summary.rows
    runs = [row.run for row in rows]
    steps = [f"{r.last_step}/{r.settings['steps']}" if r.unfinished else r.last_step for r in runs]
    columns = [
        Column("run", [printable(run.name) for run in runs], numeric=False),
        *_setting_columns(shown.keys, shown.values),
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
    return Table(columns, notes + _recipe_notes(shown))


def _group_table(summary: Summary, shown: settings.Columns) -> Table:
    groups = summary.groups
    firsts = [group.members[0] for group in groups]
    keys = [key for key in shown.keys if key != "seed"]
    columns = _setting_columns(keys, [shown.values[index] for index in firsts])
    labels = {tuple(column.cells[row] for column in columns) for row in range(len(groups))}
    if len(labels) < len(groups):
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
    shown = settings.columns([row.run.settings for row in summary.rows])
    grouped = len(summary.groups) < len(summary.rows)
    runs = _run_table(summary, shown, grouped)
    return [runs, _group_table(summary, shown)] if grouped else [runs]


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
