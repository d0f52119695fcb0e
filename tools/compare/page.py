"""Writes the page: one file that holds plotly and the data, and may load nothing else."""

import base64
import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template

from plotly.offline import get_plotlyjs

from . import plots
from .fp8_stats import Grid
from .labels import printable
from .records import CompareError
from .summary import Summary
from .tables import Report, Table

# How page.html starts. Only a file that starts so is ever replaced.
_SIGNATURE = b"<!DOCTYPE html>\n<!-- Made by shard8's //tools/compare, which may replace it. -->\n"
_SCRIPTS = ("page.js", "page_curves.js", "page_fp8.js")
_NO_FP8 = "<p>No run has FP8 statistics. To record them, train in FP8 with --fp8_stats.</p>"


def _table(table: Table | None) -> str:
    if table is None:
        return ""
    html = [f'<h2>{table.title}</h2>\n<div class="scroll"><table>']
    for number, line in enumerate(table.lines()):
        if heading := table.headings.get(number - 1):
            html.append(
                f'<tr><th class="heading" colspan="{len(line)}">{escape(heading)}</th></tr>'
            )
        tag = "td" if number else "th"
        html.append("<tr>")
        for cell, column in zip(line, table.columns, strict=True):
            kind = "number" if column.numeric else "text"
            html.append(f'<{tag} class="{kind}">{escape(cell)}</{tag}>')
        html.append("</tr>\n")
    html.append(f'</table></div><p class="note">{"<br>".join(map(escape, table.notes))}</p>')
    return "".join(html)


def _digest(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def render(
    summary: Summary, grids: Mapping[str, Grid], report: Report, warnings: Sequence[str]
) -> str:
    here = Path(__file__).parent
    library = get_plotlyjs()
    script = "\n".join((here / name).read_text("utf-8") for name in _SCRIPTS)
    data = plots.collect(summary, grids)
    return Template((here / "page.html").read_text("utf-8")).substitute(
        script_digests=f"{_digest(library)} {_digest(script)}",
        warnings="".join(f"<li>Warning: {escape(printable(text))}</li>" for text in warnings),
        reference=escape(report.reference),
        first_table=_table(report.groups or report.runs),
        last_tables=_table(report.runs if report.groups else None) + _table(report.tensors),
        last=summary.last,
        fp8=(here / "page_fp8.html").read_text("utf-8") if grids else _NO_FP8,
        # Without "<", nothing in the data can end its script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        library=library,
        script=script,
    )


def _unwritable(path: str, error: OSError) -> CompareError:
    return CompareError(f"cannot write {path}: {error.strerror}; use --html=FILE or --no_html")


def check_destination(path: str) -> None:
    """Refuses to replace anything but an earlier page."""
    try:
        os.stat(os.path.dirname(path) or os.curdir)
        if not os.path.exists(path):
            return
        if os.path.isfile(path):
            with open(path, "rb") as file:
                if file.read(len(_SIGNATURE)) == _SIGNATURE:
                    return
    except OSError as error:
        raise _unwritable(path, error) from error
    raise CompareError(f"{path} is not a page made by this tool; move it, or use --html=FILE")


def write(path: str, html: str) -> None:
    """Readers see the old page or the new one, never a part. A link is written through."""
    check_destination(path)
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".compare-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(html.encode())
        os.replace(draft, target)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
