"""Lays tables out in 80 columns.

A table that is too wide first stacks its titles on two lines, and then loses the columns that it
does not need. What is still too wide is split into panels, which each repeat the names of the rows.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest

from .tables import Column, Need, Report, Table

WIDTH = 80
_SPACING = 2
_INDENT = "  "
_MIN_WIDTH = 8
_UNBROKEN_WIDTH = 40  # A word of a row's name is not broken unless it is longer.


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def _wrap(text: str, width: int, hanging: str = "") -> list[str]:
    """Breaks at spaces where it can, and starts later lines with `hanging`.

    Unlike `textwrap`, it knows that some characters are wide.
    """
    lines = [""]
    used = 0
    for character in text:
        lines[-1] += character
        used += _width(character)
        while used > width:
            line = lines.pop()
            head, _, tail = line.rpartition(" ")
            if not head.strip():
                head, tail = line[:-1], line[-1]
            lines += [head, hanging + tail]
            used = _width(lines[-1])
    return lines


@dataclass
class _Fitted:
    """A column whose title and cells are broken into lines."""

    title: list[str]
    cells: list[list[str]]
    numeric: bool
    topic: str
    width: int


def _fit(column: Column, limit: int, stacked: bool, indent: str = "") -> _Fitted:
    """Where `limit` is too narrow for a cell, the cell goes on in further lines."""
    cells = [_wrap(indent + cell, limit, indent + _INDENT) for cell in column.cells]
    width = max(_width(line) for cell in cells for line in cell)
    stack = stacked and _width(column.title) > width
    parts = column.title.split(" ", 1) if stack else [column.title]
    title = [line for part in parts for line in _wrap(part, limit)]
    return _Fitted(title, cells, column.numeric, column.topic, max(width, *map(_width, title)))


def _span(columns: Sequence[_Fitted]) -> int:
    return sum(_SPACING + column.width for column in columns)


def _topics(columns: Sequence[_Fitted]) -> Iterator[list[_Fitted]]:
    for topic, neighbours in groupby(columns, key=lambda column: column.topic):
        together = list(neighbours)
        yield from [together] if topic else ([column] for column in together)


def _panels(table: Table, stacked: bool) -> list[list[_Fitted]]:
    first, *others = table.columns
    widest = max(map(_span, _topics([_fit(column, WIDTH, stacked) for column in others])))
    indent = _INDENT if table.headings else ""
    words = (word for text in first.cells for word in text.replace(" ", f"\n{_INDENT}").split("\n"))
    narrowest = min(len(indent) + max(map(_width, [first.title, *words])), _UNBROKEN_WIDTH)
    names = _fit(first, max(narrowest, WIDTH - widest, _MIN_WIDTH), stacked, indent)
    room = WIDTH - names.width
    panels: list[list[_Fitted]] = [[]]
    for topic in _topics([_fit(column, room - _SPACING, stacked) for column in others]):
        if panels[-1] and _span(panels[-1] + topic) > room:
            panels.append([])
        for column in topic:
            if _span([*panels[-1], column]) > room:
                panels.append([])
            panels[-1].append(column)
    return [[names, *panel] for panel in panels]


def _versions(table: Table) -> Iterator[Table]:
    """The table with fewer and fewer columns."""
    yield table
    same = [c for c in table.columns if c.need is Need.IF_IT_VARIES and len(set(c.cells)) == 1]
    if same:
        values = ", ".join(f"{column.title} {column.cells[0]}" for column in same)
        columns = [column for column in table.columns if column not in same]
        table = replace(table, columns=columns, notes=[f"In every row: {values}.", *table.notes])
        yield table
    yield replace(table, columns=[c for c in table.columns if c.need is not Need.IF_IT_FITS])


def _row(panel: Sequence[_Fitted], cells: Sequence[Sequence[str]]) -> Iterator[str]:
    for texts in zip_longest(*cells, fillvalue=""):
        padded = []
        for text, column in zip(texts, panel, strict=True):
            padding = " " * (column.width - _width(text))
            padded.append(padding + text if column.numeric else text + padding)
        yield (" " * _SPACING).join(padded).rstrip()


def _height(panels: Sequence[Sequence[_Fitted]]) -> int:
    """Without the titles."""
    rows = (row for panel in panels for row in zip(*(c.cells for c in panel), strict=True))
    return sum(max(map(len, row)) for row in rows)


def _lines(whole: Table) -> Iterator[str]:
    layouts = [
        (own, _panels(own, stacked)) for own in _versions(whole) for stacked in (False, True)
    ]
    table, panels = min(layouts, key=lambda layout: _height(layout[1]))
    yield from ("", table.title, "-" * len(table.title))
    for panel in panels:
        depth = max(len(column.title) for column in panel)
        yield from _row(panel, [[""] * (depth - len(c.title)) + c.title for c in panel])
        for number, cells in enumerate(zip(*(column.cells for column in panel), strict=True)):
            if number in table.headings:
                yield from _wrap(table.headings[number], WIDTH)
            yield from _row(panel, cells)
        yield ""
    for note in table.notes:
        yield from _wrap(note, WIDTH)


def render(report: Report) -> str:
    lines = _wrap(report.reference, WIDTH)
    for table in filter(None, (report.groups, report.runs, report.tensors)):
        lines += _lines(table)
    return "\n".join(lines) + "\n"
