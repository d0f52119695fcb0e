"""Runs shard8 and PyTorch FSDP2 in turn, and prints each speed target beside its measured value.

A missed target is reported, and is not an error.
"""

import argparse
import itertools
import json
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import processor, report
from .children import BenchError
from .processor import Bf16Unit
from .runner import Programs, Runner
from .samples import Samples
from .targets import GROUPS, Group
from .workloads import SIDES, WARM_UP_STEPS, WORKLOADS, Run


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BenchError(f"{message}; see --help")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--only", default=",".join(GROUPS), metavar="A,B", help=f"of: {', '.join(GROUPS)}")
    add("--repeats", type=int, default=3, metavar="N", help="of everything (default: 3)")
    add("--steps", type=int, metavar="N", help="in a run (default: by workload, 5 to 22)")
    add("--data", type=Path, metavar="FILE", help="a text to train on (default: random letters)")
    add("--no_peer", action="store_true", help="neither run nor install PyTorch")
    add("--avx2", action="store_true", help="hold both sides and the ceiling to AVX2")
    add("--json", action="store_true", help="print JSON, with every sample, in place of tables")
    flags = parser.parse_args(arguments)
    flags.only = flags.only.split(",")
    for name in flags.only:
        if name not in GROUPS:
            raise BenchError(f"--only has {name!r}, which is none of {', '.join(GROUPS)}")
    if flags.repeats < 1:
        raise BenchError(f"--repeats must be at least 1, not {flags.repeats}")
    if flags.steps is not None and flags.steps <= WARM_UP_STEPS:
        raise BenchError(f"--steps must be more than the {WARM_UP_STEPS} that warm up")
    if flags.data and not flags.data.is_file():
        raise BenchError(f"--data: {flags.data} is not a file")
    return flags


def schedule(groups: list[Group], with_peer: bool, unit: Bf16Unit) -> list[Run]:
    """Each run once, however many groups need it, and next to those that it is compared with."""
    runs = {run for group in groups for run in group.runs if with_peer or not run.is_peer}
    if unit is Bf16Unit.NONE:  # There PyTorch's BF16 is 7 times slower than FP32.
        runs = {run for run in runs if not (run.is_peer and run.precision == "bf16")}
    names = list(WORKLOADS)
    return sorted(
        runs, key=lambda run: (names.index(run.workload), SIDES.index(run.side), run.precision)
    )


def _say(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr, flush=True)


def _measure(
    runner: Runner, runs: list[Run], families: list[str], repeats: int, samples: Samples
) -> None:
    for repeat in range(1, repeats + 1):
        for workload, its_runs in itertools.groupby(runs, lambda run: run.workload):
            ceilings = runner.micro("ceiling")
            samples.flops_per_core[workload].append(ceilings.pop("ceiling/sgemm"))
            samples.bf16_flops_per_core[workload].append(max(ceilings.values()))
            for run in its_runs:
                rate, mib = runner.train(run)
                samples.tokens_per_s[run].append(rate)
                if mib is not None:
                    samples.mib[run].append(mib)
                _say(f"{repeat}/{repeats} {run}: {rate:,.0f} tokens/s")
        for family in families:
            for name, value in runner.micro(family).items():
                samples.micro[name].append(value)
            _say(f"{repeat}/{repeats} microbenchmarks of {family}")


def _bench(flags: argparse.Namespace) -> None:
    groups = [group for name, group in GROUPS.items() if name in flags.only]
    samples = Samples(bf16_unit=Bf16Unit.NONE if flags.avx2 else processor.bf16_unit())
    runs = schedule(groups, not flags.no_peer, samples.bf16_unit)
    families = [group.micro for group in groups if group.micro]
    programs = Programs.in_runfiles(Path(os.environ["RUNFILES_DIR"]))
    with Runner(programs, flags.data, flags.steps, flags.avx2) as runner:
        _measure(runner, runs, families, flags.repeats, samples)
    setting = {
        "hardware": processor.description() + (", held to AVX2" if flags.avx2 else ""),
        **runner.descriptions,
        "data": str(flags.data or "random letters"),
        "repeats": str(flags.repeats),
    }
    results = [result for group in groups for result in group.results(samples)]
    built = report.build(setting, runs, samples, results)
    print(json.dumps(built, indent=2) if flags.json else report.as_text(built), flush=True)


def main() -> int:
    # Unwinds, and so ends the children.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # `bazel run` starts a program in its runfiles.
        if caller := os.environ.get("BUILD_WORKING_DIRECTORY"):
            os.chdir(caller)
        _bench(parse(sys.argv[1:]))
    except (BenchError, OSError) as error:
        _say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
