"""Writes the page: one file that holds plotly and the data, and may load nothing else."""

import base64
import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import Template

from plotly.offline import get_plotlyjs

from .labels import printable
from .plots import Json
from .records import CompareError
from .tables import Table

# How page.html starts. Only a file that starts so is ever replaced.
_SIGNATURE = b"<!DOCTYPE html>\n<!-- Made by shard8's //tools/compare, which may replace it. -->\n"
_NO_FP8 = "<p>No run has FP8 statistics. To record them, train in FP8 with --fp8_stats.</p>"


def _table(table: Table) -> str:
    html = ['<div class="scroll"><table>']
    for number, line in enumerate(table.lines()):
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


def render(tables: Sequence[Table], warnings: Sequence[str], runs: list[Json], last: int) -> str:
    here = Path(__file__).parent
    library, script = get_plotlyjs(), (here / "page.js").read_text("utf-8")
    has_fp8 = any(run["fp8"] for run in runs)
    return Template((here / "page.html").read_text("utf-8")).substitute(
        script_digests=f"{_digest(library)} {_digest(script)}",
        warnings="".join(f"<li>Warning: {escape(printable(text))}</li>" for text in warnings),
        tables="\n".join(map(_table, tables)),
        last=last,
        fp8=(here / "page_fp8.html").read_text("utf-8") if has_fp8 else _NO_FP8,
        # Without "<", nothing in the data can end its script element.
        data=json.dumps(runs, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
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
