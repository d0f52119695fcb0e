"""Finds NVIDIA's libraries, which the archive leaves out."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path


class MissingLibraries(Exception):
    pass


def toolkit() -> Path:
    return Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")


def _given_folders() -> list[Path]:
    return [Path(name) for name in os.environ.get("LD_LIBRARY_PATH", "").split(":") if name]


def _system_has(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def search_path(root: Path) -> list[Path]:
    """Returns the folders in which the archive's programs find all that they link."""
    wheels = [folder for site in sys.path for folder in sorted(Path(site).glob("nvidia/*/lib"))]
    candidates = [*_given_folders(), toolkit() / "lib64", *wheels]
    needed = set(_given_folders())  # The driver may be in one of these.
    missing = []
    for name in (root / "nvidia_libraries.txt").read_text().split():
        folder = next((folder for folder in candidates if (folder / name).exists()), None)
        if folder is not None:
            needed.add(folder)
        elif not _system_has(name):
            missing.append(name)
    if missing:
        raise MissingLibraries(
            f"cannot find {', '.join(missing)} in LD_LIBRARY_PATH, {toolkit() / 'lib64'}, "
            f"the wheels of {sys.executable} or the system's folders"
        )
    # The programs run in another folder, so a relative one would change its meaning.
    return [root / "lib", *(f.absolute() for f in dict.fromkeys(candidates) if f in needed)]
