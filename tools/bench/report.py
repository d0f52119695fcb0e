"""The report: as data for JSON, and from that as tables."""

from dataclasses import asdict
from typing import Any

from .samples import Samples, Spread, ratios
from .targets import Result
from .workloads import WORKLOADS, Run


def _series(values: list[float]) -> dict[str, Any] | None:
    spread = Spread.of(values)
    return {**asdict(spread), "values": values} if spread else None


def build(
    setting: dict[str, str], runs: list[Run], samples: Samples, results: list[Result]
) -> dict[str, Any]:
    def gflops(by_workload: dict[str, list[float]]) -> dict[str, Any] | None:
        return _series([flops / 1e9 for values in by_workload.values() for flops in values])

    return {
        "setting": setting,
        "sgemm_gflops_per_core": gflops(samples.flops_per_core),
        "bf16_gflops_per_core": gflops(samples.bf16_flops_per_core),
        "runs": [
            {
                **asdict(run),
                "flops_per_token": WORKLOADS[run.workload].flops_per_token(),
                "tokens_per_s": _series(samples.tokens_per_s[run]),
                "ceiling": _series(samples.ceiling(run)),
                "share": _series(ratios(samples.tokens_per_s[run], samples.ceiling(run))),
                "peak_mib": _series(samples.mib[run]),
            }
            for run in runs
        ],
        "microbenchmarks": {name: _series(values) for name, values in samples.micro.items()},
        "targets": [{**asdict(result), "met": result.met} for result in results],
    }


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _median(spread: dict[str, Any] | None) -> str:
    return _number(spread["median"]) if spread else "-"


def _range(spread: dict[str, Any] | None) -> str:
    return f"{_number(spread['low'])} to {_number(spread['high'])}" if spread else "-"


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    )


def _run_row(run: dict[str, Any]) -> list[str]:
    return [
        str(Run(run["workload"], run["precision"], run["side"])),
        _median(run["tokens_per_s"]),
        _range(run["tokens_per_s"]),
        _median(run["ceiling"]),
        f"{run['share']['median']:.0%}",
        _median(run["peak_mib"]),
    ]


def _target_row(target: dict[str, Any]) -> list[str]:
    signs = {"at_least": ">=", "at_most": "<="}
    bound = "".join(f"{sign} {target[key]:,g}" for key, sign in signs.items() if target[key])
    verdict = {True: "met", False: "MISSED", None: "" if target["spread"] else "no peer"}
    spread = target["spread"]
    return [target["name"], _median(spread), _range(spread), bound, verdict[target["met"]]]


def as_text(report: dict[str, Any]) -> str:
    parts = ["\n".join(f"{name}: {value}" for name, value in report["setting"].items())]
    if sgemm := report["sgemm_gflops_per_core"]:
        header = ["Run", "Tokens/s", "Range", "Ceiling", "Share", "Peak MiB"]
        bf16 = report["bf16_gflops_per_core"]
        parts += [
            "The ceiling is the model's FLOPs at one of these speeds, in GFLOP/s per core.\n"
            f"In FP32, oneDNN's sgemm: {_median(sgemm)} ({_range(sgemm)}).\n"
            f"In BF16 and FP8, the fastest BF16 product: {_median(bf16)} ({_range(bf16)}).\n"
            "The eager and compiled runs are PyTorch's.",
            _table([header, *map(_run_row, report["runs"])]),
        ]
    header = ["Measure", "Median", "Range", "Target", ""]
    parts.append(_table([header, *map(_target_row, report["targets"])]))
    return "\n\n".join(parts)
