"""Runs clang-tidy on the files that are named, for tools/lint.

A file that passed is not checked again until it, a header that it includes, or the set-up changes.
Most of a file's time goes to its headers, so a folder's files are checked as one. If that fails,
each is checked alone, which decides, and which gives the right file names and lines.
"""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

PRECOMPILED = Path("third_party/precompiled/library.h")
DEVICE_HEADER = Path("tests/cuda_sim/device_code.h")
CONFIGS = [Path(".clang-tidy"), Path("tests/cuda_sim/.clang-tidy")]
# Programs, Highway's kernels and the tests' back ends define names that their neighbours do too.
STANDS_ALONE = re.compile(r"int main\(|HWY_TARGET_INCLUDE|namespace shard8::testing::back_end")


@cache
def included_by(file: Path) -> list[Path]:
    names = re.findall(r'^#include "(.*)"', file.read_text(), re.MULTILINE)
    return [path for name in names for path in (Path(name), file.parent / name) if path.is_file()]


def with_headers(*files: Path) -> list[Path]:
    found = list(files)
    for file in found:
        found += [header for header in included_by(file) if header not in found]
    return found


def uses_libtorch(file: Path) -> bool:
    return "libtorch" in file.parts


def group_of(file: Path) -> str:
    if uses_libtorch(file):
        return "libtorch"
    if file.suffix == ".cu":
        return "kernels"
    return str(file if STANDS_ALONE.search(file.read_text()) else file.parent)


@dataclass
class Tidy:
    flags: list[str]
    stamps: Path
    scratch: Path

    def stamp(self, file: Path) -> Path:
        digest = hashlib.sha256(repr((self.flags, file)).encode())
        sources = with_headers(file, DEVICE_HEADER) if file.suffix == ".cu" else with_headers(file)
        for path in [Path(__file__), PRECOMPILED, *CONFIGS, *sources]:
            digest.update(path.read_bytes())
        return self.stamps / digest.hexdigest()

    def prepare(self) -> None:
        for config in CONFIGS:
            (self.scratch / config.parent).mkdir(parents=True, exist_ok=True)
            shutil.copy(config, self.scratch / config)
        precompile = ["-x", "c++-header", "-fpch-instantiate-templates", str(PRECOMPILED)]
        subprocess.run(["clang-22", *self.flags, *precompile, "-o", self.pch()], check=True)

    def pch(self) -> str:
        return str(self.scratch / "library.pch")

    def run(self, source: Path, like: Path, *options: str) -> subprocess.CompletedProcess[str]:
        flags = [*self.flags, "-x", "c++", "-iquote", str(like.parent)]
        if not uses_libtorch(like):
            flags += ["-include-pch", self.pch()]
        if like.suffix == ".cu":  # Kernels are checked as the simulated GPU compiles them.
            flags += ["-include", str(DEVICE_HEADER)]
        command = ["clang-tidy", "--quiet", *options, str(source), "--", *flags]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def pass_as_one(self, files: list[Path]) -> bool:
        joined = self.scratch / files[0]
        joined.parent.mkdir(parents=True, exist_ok=True)
        joined.write_text("".join(file.read_text() for file in files))
        # clang-format removes a file's own repeated includes.
        result = self.run(joined, files[0], "--checks=-readability-duplicate-include")
        if result.returncode != 0:
            reasons = re.findall(r"error: .*", result.stdout)[:3]
            print(f"Checking {files[0]} and its neighbours one by one, after {reasons}", flush=True)
        return result.returncode == 0

    def check(self, stamps: dict[Path, Path]) -> bool:
        files = list(stamps)
        together = len(files) > 1 and self.pass_as_one(files)
        good = True
        for file in files:
            if not together and (result := self.run(file, file)).returncode != 0:
                print(result.stdout, flush=True)
                good = False
            elif self.stamp(file) == stamps[file]:  # Unless it was edited meanwhile.
                stamps[file].touch()
        return good


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stamps", type=Path, required=True, help="notes the files that passed")
    parser.add_argument("--flag", action="append", default=[], help="for the compiler")
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    arguments.stamps.mkdir(parents=True, exist_ok=True)
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(cores) as pool:
        tidy = Tidy(arguments.flag, arguments.stamps, Path(scratch))
        groups: dict[str, dict[Path, Path]] = defaultdict(dict)
        for file in arguments.files:
            if not (stamp := tidy.stamp(file)).exists():
                groups[group_of(file)][file] = stamp
        if groups:
            tidy.prepare()
        results = list(pool.map(tidy.check, sorted(groups.values(), key=len, reverse=True)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
