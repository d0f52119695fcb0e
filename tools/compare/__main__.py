"""Compares training runs: prints a table or JSON, and writes a page of plots."""

import argparse
import contextlib
import os
import sys
from typing import NoReturn

from . import json_report, labels, page, plots, runs, summary, tables
from .records import CompareError

_SLOW_BYTES = 1 << 30


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CompareError(f"{message}; see --help")


def _parse() -> argparse.Namespace:
    parser = _Parser(prog="compare", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("folders", nargs="+", metavar="RUN_DIR", help="a run's folder; gaps are to the first")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--html", default="compare.html", metavar="FILE", help="the page (default: %(default)s)")
    add("--no_html", action="store_true", help="write no page; the same as --html=")
    add("--last", type=int, default=50, metavar="N", help="steps in the final loss (default: 50)")
    flags = parser.parse_intermixed_args()
    if not 1 <= flags.last <= runs.MAX_STEPS:
        raise CompareError(f"--last must be from 1 to {runs.MAX_STEPS:,}, not {flags.last}")
    return flags


def _put(descriptor: int, text: str) -> None:
    """Unbuffered, so that a failure shows here and not as a traceback when Python exits."""
    rest = memoryview(text.encode())
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        _put(2, f"compare: {labels.printable(message)}\n")


def _compare(flags: argparse.Namespace) -> None:
    destination = "" if flags.no_html else flags.html
    if destination:
        page.check_destination(destination)
    warnings: list[str] = []
    loaded = runs.load(flags.folders, warnings.append)
    result = summary.summarise(loaded, flags.last, warnings.append)
    shown = tables.build(result)
    if destination:
        size = sum(map(os.path.getsize, plots.fp8_files(loaded).values()))
        if size > _SLOW_BYTES:
            _say(f"reading {size / 2**30:.1f} GiB of FP8 statistics, which --no_html would skip")
        data = plots.collect(result, warnings.append)
        page.write(destination, page.render(shown, warnings, data, flags.last))
    try:
        _put(1, json_report.render(result, warnings) if flags.json else tables.as_text(shown))
    except OSError as error:
        raise CompareError(f"cannot write to standard output: {error.strerror}") from error
    for warning in warnings:
        _say(f"warning: {warning}")
    if destination:
        _say(f"wrote {os.path.abspath(destination)}")


def main() -> int:
    try:
        # `bazel run` starts a program in its runfiles.
        if caller := os.environ.get("BUILD_WORKING_DIRECTORY"):
            os.chdir(caller)
        _compare(_parse())
    except (CompareError, OSError) as error:
        _say(str(error))
        return 1
    except MemoryError:
        _say("out of memory; compare fewer runs at a time")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
