"""Checks shard8 on this machine's GPUs, most telling stages first, and writes a JSON report.

Exits with 0 if all that this machine can run passed, 1 after a failure, 3 if the time ran out
first, and 77 if nothing could run.
"""

from __future__ import annotations

import argparse
import contextlib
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

# Of the archive, in which all commands run.
ROOT = Path(__file__).absolute().parents[2]
DRIVER = Path("/proc/driver/nvidia/version")
CANNOT_RUN = 77
MAX_MINUTES = 24 * 60
PROBE_SECONDS = 60
FINISHED_CASE = re.compile(r"\d+\.\d+ s: ")
# How Catch2 and compute-sanitizer begin to report one.
FAULT = re.compile(r": FAILED:$|^========= (Invalid|Error:|Race reported)", re.MULTILINE)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="run only these")
    parser.add_argument("--list", action="store_true", help="list the stages")
    parser.add_argument("--minutes", type=float, default=8, help="for all stages (default: 8)")
    parser.add_argument("--report", type=Path, default="gpu_check.json", help="where to write it")
    parser.add_argument(
        "--exec",
        nargs=argparse.REMAINDER,
        help="instead, run this command in the archive's folder, with its libraries",
    )
    arguments = parser.parse_args()
    if arguments.exec == []:
        parser.error("--exec needs a command, such as bin/gpu_tests --list-tests")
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


def _environment() -> dict[str, str]:
    folders = ":".join(str(folder) for folder in libraries.search_path(ROOT))
    # All ranks are on this host, which may have no network.
    return {"NCCL_SOCKET_IFNAME": "lo", **os.environ, "LD_LIBRARY_PATH": folders}


def _ending(code: int | None) -> str:
    if code is None:
        return "stopped at its time limit"
    return f"exit code {code}" if code > 0 else f"ended by signal {-code}"


def _probe(scratch: Path, report: Result) -> Machine:
    env = _environment()
    report["library_folders"] = env["LD_LIBRARY_PATH"].split(":")
    facts = scratch / "machine.json"
    command = Command(["bin/gpu_benchmarks", "--probe", f"--figures={facts}"], env)
    code, output = process.run(command, ROOT, PROBE_SECONDS)
    if code == CANNOT_RUN:
        raise Skipped(output.strip())
    if code != 0:
        raise Unsound(f"bin/gpu_benchmarks --probe: {_ending(code)}. {output.strip()}")
    print(output, end="")
    report.update(json.loads(facts.read_text()))
    with contextlib.suppress(OSError):
        report["versions"]["kernel_module"] = DRIVER.read_text().partition("\n")[0]
    return Machine(scratch, len(report["gpus"]), env)


def _can_run(stage: Stage, machine: Machine) -> bool:
    try:
        return stage.needs is not None or bool(stage.command(machine))
    except Skipped:
        return False


def _run_stage(stage: Stage, machine: Machine, seconds: float) -> Result:
    result: Result = {}
    start = time.monotonic()
    try:
        code, output = process.run(stage.command(machine), ROOT, seconds)
        if code == CANNOT_RUN:
            raise Skipped(output.strip().rpartition("\n")[2])
        result.update(seconds=round(time.monotonic() - start, 1), output=output)
        result["figures"] = stage.figures(machine)
        if code is None and not FAULT.search(output):
            return {**result, "result": "unfinished", "reason": _ending(code)}
        if code != 0 and not stage.runs_shard8:
            raise Skipped(f"the other program failed: {_ending(code)}")
        if code != 0:
            raise Unsound(_ending(code) + (", after a fault" if code is None else ""))
        stage.verify(result["figures"])
    except Skipped as reason:
        return {**result, "result": "skipped", "reason": str(reason)}
    except (Unsound, OSError, ValueError) as reason:
        return {**result, "result": "failed", "reason": str(reason)}
    return {**result, "result": "passed"}


def _print_output(result: Result) -> None:
    """The first fault, which may have caused the others, or else the end."""
    lines = result.get("output", "").splitlines()
    finished = [line for line in lines if FINISHED_CASE.match(line)]
    lines = [line for line in lines if line.strip() and not FINISHED_CASE.match(line)]
    count = 25 if result["result"] == "passed" else 40
    faults = (number - 6 for number, line in enumerate(lines) if FAULT.search(line))
    for line in lines[max(0, next(faults, len(lines) - count)) :][:count]:
        print(line)
    if finished and result["result"] != "passed":
        print("The last case that finished took", finished[-1])


def _conclude(results: dict[str, Result]) -> tuple[int, str]:
    """Returns the exit code and the verdict."""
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
        return 1, f"FAILED: {failed}"
    if named("skipped", "not chosen") or left:
        code = 3 if left else 0 if named("passed") else CANNOT_RUN
        return (
            code,
            f"PARTLY CHECKED: nothing failed, and these passed: {named('passed') or 'none'}",
        )
    return 0, "PASSED. The speed targets are reported above, and do not decide this."


def _save(report: Result, path: Path) -> None:
    path.write_text(json.dumps(report, indent=2) + "\n")


def _check(arguments: argparse.Namespace, scratch: Path, report: Result) -> tuple[int, str]:
    budget = arguments.minutes * 60
    deadline = time.monotonic() + budget
    chosen = _chosen(arguments.stages)
    results: dict[str, Result] = {
        stage.name: {"result": "not reached" if stage in chosen else "not chosen"}
        for stage in STAGES
    }
    report["stages"] = results
    _save(report, arguments.report)
    try:
        machine = _probe(scratch, report)
    except (Skipped, libraries.MissingLibraries) as reason:
        return CANNOT_RUN, f"SKIPPED, nothing was checked: {reason}"
    except Unsound as reason:
        return 1, f"FAILED: {reason}"
    runnable = [stage for stage in chosen if _can_run(stage, machine)]
    for stage in chosen:
        left = deadline - time.monotonic()
        if stage in runnable and left <= 0:
            continue
        # So that a stage which hangs leaves time for the next.
        limit = left if [stage] == runnable[-1:] else min(left, max(budget * stage.share, left / 2))
        if stage in runnable:
            print(f"== {stage.name}, for up to {limit:.0f} s: {stage.checks}")
        # The report is current at all times, since this process may be killed.
        results[stage.name] = {"result": "unfinished", "reason": "interrupted"}
        _save(report, arguments.report)
        results[stage.name] = _run_stage(stage, machine, limit)
        _print_output(results[stage.name])
    return _conclude(results)


def main() -> int:
    arguments = _arguments()
    if arguments.list:
        print("\n".join(f"{stage.name:<11} {stage.checks}" for stage in STAGES))
        return 0
    # An orderly exit ends the stage's processes, which are in a session of their own.
    for number in process.STOP_SIGNALS:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        if arguments.exec:
            env = _environment()
            os.chdir(ROOT)
            os.execvpe(arguments.exec[0], arguments.exec, env)
        report: Result = {"format_version": 1}
        with tempfile.TemporaryDirectory() as scratch:
            code, report["verdict"] = _check(arguments, Path(scratch), report)
        _save(report, arguments.report)
    except (OSError, libraries.MissingLibraries) as error:
        print(f"run: {error}", file=sys.stderr)
        return 1
    print(f"The report is in {arguments.report}\n{report['verdict']}")
    return code


if __name__ == "__main__":
    sys.exit(main())
