"""Checks shard8 on this machine's GPUs, most telling stages first, and writes a JSON report.

Exits with 0 if all that this machine can run passed, 1 after a failure, 3 if the time ran out
first, and 77 if nothing could run.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from . import libraries, process
from .stages import STAGES, Command, Machine, Skipped, Stage, Unsound

Result = dict[str, Any]

CANNOT_RUN = 77
MAX_MINUTES = 24 * 60
PROBE_SECONDS = 60
FINISHED_CASE = re.compile(r"\d+\.\d+ s: ")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="run only these")
    parser.add_argument("--list", action="store_true", help="list the stages")
    parser.add_argument("--minutes", type=float, default=8, help="for all stages (default: 8)")
    parser.add_argument("--report", type=Path, default="gpu_check.json", help="where to write it")
    arguments = parser.parse_args()
    names = [stage.name for stage in STAGES]
    for name in arguments.stages:
        if name not in names:
            parser.error(f'there is no stage "{name}"; choose from {", ".join(names)}')
    if not 0 < arguments.minutes <= MAX_MINUTES:
        parser.error(f"--minutes must be above 0 and at most {MAX_MINUTES}")
    return arguments


def _chosen(names: list[str]) -> list[Stage]:
    wanted = {*names, *(stage.needs for stage in STAGES if stage.name in names)}
    return [stage for stage in STAGES if not names or stage.name in wanted]


def _probe(root: Path, scratch: Path, report: Result) -> Machine:
    folders = [str(folder) for folder in libraries.search_path(root)]
    # All ranks are on this host, which may have no network.
    env = {"NCCL_SOCKET_IFNAME": "lo", **os.environ, "LD_LIBRARY_PATH": ":".join(folders)}
    report["library_folders"] = folders
    facts = scratch / "machine.json"
    command = Command(["bin/gpu_benchmarks", "--probe", f"--figures={facts}"], env)
    code, output = process.run(command, root, PROBE_SECONDS)
    if code != 0:
        raise Skipped(output.strip() or "the GPU's driver did not answer")
    print(output, end="")
    report.update(json.loads(facts.read_text()))
    return Machine(root, scratch, len(report["gpus"]), env)


def _run_stage(stage: Stage, machine: Machine, seconds: float) -> Result:
    result: Result = {}
    start = time.monotonic()
    try:
        code, output = process.run(stage.command(machine), machine.root, seconds)
        if code == CANNOT_RUN:
            raise Skipped(output.strip().rpartition("\n")[2])
        result.update(seconds=round(time.monotonic() - start, 1), output=output)
        result["figures"] = stage.figures(machine)
        if code is None:
            return {**result, "result": "unfinished", "reason": f"stopped after {seconds:.0f} s"}
        if code != 0:
            raise Unsound(f"exit code {code}" if code > 0 else f"ended by signal {-code}")
        stage.verify(result["figures"])
    except Skipped as reason:
        return {"result": "skipped", "reason": str(reason)}
    except (Unsound, OSError, ValueError) as reason:
        return {**result, "result": "failed", "reason": str(reason)}
    return {**result, "result": "passed"}


def _print_output(result: Result) -> None:
    """The end of it. Of the test cases that finished, only the last tells where a hang began."""
    lines = result.get("output", "").splitlines()
    finished = [line for line in lines if FINISHED_CASE.match(line)]
    lines = [line for line in lines if line.strip() and not FINISHED_CASE.match(line)]
    for line in lines[-8 if result["result"] == "passed" else -40 :]:
        print(line)
    if finished and result["result"] == "unfinished":
        print("The last case that finished took", finished[-1])


def _conclude(results: dict[str, Result]) -> int:
    print("== Results")
    for stage in STAGES:
        result = results[stage.name]
        reason = f" ({result['reason']})" if "reason" in result else ""
        print(f"{stage.name:<11} {result['result']}{reason}")

    def named(*outcomes: str) -> str:
        return ", ".join(name for name, result in results.items() if result["result"] in outcomes)

    if results["nccl"]["result"] not in ("passed", "failed"):
        print("NCCL between GPUs was not checked.")
    if left := named("unfinished", "not reached"):
        print(f"Out of time for {left}. Name them as arguments, or raise --minutes.")
    if failed := named("failed"):
        print(f"FAILED: {failed}")
        return 1
    if named("skipped", "not chosen") or left:
        print(f"PARTLY CHECKED: nothing failed, and these passed: {named('passed') or 'none'}")
        return 3 if left else 0 if named("passed") else CANNOT_RUN
    print("PASSED. The speed targets are reported above, and do not decide this.")
    return 0


def _save(report: Result, path: Path) -> None:
    path.write_text(json.dumps(report, indent=2) + "\n")


def _check(arguments: argparse.Namespace, scratch: Path) -> int:
    budget = arguments.minutes * 60
    deadline = time.monotonic() + budget
    chosen = _chosen(arguments.stages)
    results: dict[str, Result] = {
        stage.name: {"result": "not reached" if stage in chosen else "not chosen"}
        for stage in STAGES
    }
    report: Result = {"format_version": 1, "stages": results}
    _save(report, arguments.report)
    try:
        machine = _probe(Path(__file__).absolute().parents[2], scratch, report)
    except (Skipped, libraries.MissingLibraries) as reason:
        _save({**report, "error": str(reason)}, arguments.report)
        print(f"SKIPPED, nothing was checked: {reason}")
        return CANNOT_RUN
    for stage in chosen:
        left = deadline - time.monotonic()
        if left <= 0:
            break
        print(f"== {stage.name}: {stage.checks}")
        # The report is current at all times, since this process may be killed.
        results[stage.name] = {"result": "unfinished", "reason": "interrupted"}
        _save(report, arguments.report)
        # A stage gets more than its share if the later ones can spare it.
        kept = budget * sum(later.share for later in chosen[chosen.index(stage) + 1 :])
        limit = min(left, max(budget * stage.share, left - kept))
        results[stage.name] = _run_stage(stage, machine, limit)
        _print_output(results[stage.name])
    _save(report, arguments.report)
    print(f"The report is in {arguments.report}")
    return _conclude(results)


def main() -> int:
    arguments = _arguments()
    if arguments.list:
        print("\n".join(f"{stage.name:<11} {stage.checks}" for stage in STAGES))
        return 0
    # An orderly exit ends the stage's processes, which are in a session of their own.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _check(arguments, Path(scratch))
    except OSError as error:
        print(f"run: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
