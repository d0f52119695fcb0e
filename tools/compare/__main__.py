"""Compares training runs: prints tables or JSON, and writes a page of plots."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import events, fp8_stats, json_report, labels, page, runs, summary, tables, terminal, worst
from .records import CompareError, Warn

_SLOW_BYTES = 1 << 30


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CompareError(f"{message}; see --help")


def _parse() -> argparse.Namespace:
    parser = _Parser(prog="compare", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        metavar="RUN_DIR",
        help="a run's folder, or a parent of such folders; gaps are to the first run",
    )
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--html", default="compare.html", metavar="FILE", help="the page (default: %(default)s)")
    add("--no_html", action="store_true", help="write no page; the same as --html=")
    add("--last", type=int, default=50, metavar="N", help="steps in the final loss (default: 50)")
    add(
        "--worst",
        type=int,
        metavar="N",
        help="list each run's N worst tensors by SNR, by underflow and by saturation "
        f"(default: {worst.USUAL_COUNT}, or 1 if over {worst.FEW_RUNS} runs have statistics)",
    )
    add("--tensorboard", metavar="DIR", help="also write each run's event file, in a new DIR/RUN")
    flags = parser.parse_intermixed_args()
    if not 1 <= flags.last <= runs.MAX_STEPS:
        raise CompareError(f"--last must be from 1 to {runs.MAX_STEPS:,}, not {flags.last}")
    if flags.worst is not None and not 0 <= flags.worst <= fp8_stats.MAX_TENSORS:
        raise CompareError(f"--worst must be from 0 to {fp8_stats.MAX_TENSORS}, not {flags.worst}")
    return flags


def _put(descriptor: int, text: str) -> None:
    """Unbuffered, so that a failure shows here and not as a traceback when Python exits."""
    rest = memoryview(text.encode())
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        _put(2, f"compare: {labels.printable(message)}\n")


def _read_stats(loaded: Sequence[runs.Run], needed: bool, warn: Warn) -> dict[str, fp8_stats.Grid]:
    """By the name of the run. Unless they are `needed`, unreadable statistics are a warning."""
    paths = {run.name: fp8_stats.path_of(run) for run in loaded}
    paths = {name: path for name, path in paths.items() if os.path.lexists(path)}
    size = sum(os.path.getsize(path) for path in paths.values() if os.path.isfile(path))
    if size > _SLOW_BYTES:
        _say(f"reading {size / 2**30:.1f} GiB of FP8 statistics; --no_html --worst=0 skips them")
    grids = {}
    for name, path in paths.items():
        try:
            grids[name] = fp8_stats.read(path, fp8_stats.MAX_CELLS // len(paths), warn)
        except CompareError as error:
            if needed:
                raise
            warn(f"{error}; the worst tensors of {name} are left out")
    return {name: grid for name, grid in grids.items() if grid.tensors}


def _compare(flags: argparse.Namespace) -> None:
    destination = "" if flags.no_html else flags.html
    if destination:
        page.check_destination(destination)
    warnings: list[str] = []
    loaded = runs.load(flags.folders, warnings.append)
    if flags.tensorboard:
        events.check_destination(flags.tensorboard, loaded)
    result = summary.summarise(loaded, flags.last, warnings.append)
    needed = bool(destination or flags.tensorboard)
    grids = _read_stats(loaded, needed, warnings.append) if needed or flags.worst != 0 else {}
    suspects = worst.by_run(grids, flags.worst)
    shown = tables.build(result, suspects)
    if destination:
        page.write(destination, page.render(result, grids, shown, warnings))
    if flags.tensorboard:
        events.write(flags.tensorboard, result, {name: suspects.get(name, []) for name in grids})
    text = json_report.render(result, suspects, warnings) if flags.json else terminal.render(shown)
    try:
        _put(1, text)
    except OSError as error:
        raise CompareError(f"cannot write to standard output: {error.strerror}") from error
    for warning in warnings:
        _say(f"warning: {warning}")
    for path in filter(None, (destination, flags.tensorboard)):
        _say(f"wrote {os.path.abspath(path)}")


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
