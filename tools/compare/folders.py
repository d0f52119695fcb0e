"""Turns the folders on the command line into the folders of runs, and names them."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from .records import CompareError

MAX_RUNS = 256


def _is_run(folder: str) -> bool:
    return os.path.lexists(os.path.join(folder, "run.json"))


def _natural(name: str) -> tuple[list[str | int], str]:
    """Puts seed-2 before seed-10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _runs_inside(parent: str) -> list[str]:
    if not os.path.isdir(parent) or _is_run(parent):
        return []
    try:
        names = [name for name in os.listdir(parent) if not name.startswith(".")]
    except OSError as error:
        raise CompareError(f"cannot read {parent}: {error.strerror}") from error
    paths = (os.path.join(parent, name) for name in sorted(names, key=_natural))
    return list(filter(_is_run, paths))


def expand(arguments: Sequence[str]) -> list[str]:
    """Replaces each parent folder by the runs directly inside it.

    A run comes where it is first met. It comes again only if it is named itself more than once.
    """
    folders: list[str] = []
    named: set[str] = set()
    listed: set[str] = set()
    for argument in arguments:
        inside = _runs_inside(argument)
        for folder in inside or [argument]:
            real = os.path.realpath(folder)
            if real not in listed or (not inside and real in named):
                folders.append(folder)
            listed.add(real)
            if not inside:
                named.add(real)
    if len(folders) > MAX_RUNS:
        raise CompareError(f"{len(folders)} runs are too many; the limit is {MAX_RUNS}")
    return folders


def names(folders: Sequence[str]) -> list[str]:
    """The shortest end of each path that no other folder has. A repeated folder gets a number."""
    # A file name need not be UTF-8, but JSON and HTML must be.
    paths = [
        PurePath(os.fsencode(os.path.abspath(folder)).decode(errors="backslashreplace")).parts
        for folder in folders
    ]
    ends = Counter(path[start:] for path in set(paths) for start in range(len(path)))
    result: list[str] = []
    for path in paths:
        start = max(start for start in range(len(path)) if ends[path[start:]] == 1)
        name = stem = os.path.join(*path[start:])
        copy = 1
        while name in result:
            copy += 1
            name = f"{stem} #{copy}"
        result.append(name)
    return result
