"""What was measured, with a value for each repeat, and its statistics."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from .processor import Bf16Unit
from .workloads import WORKLOADS, Run


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @staticmethod
    def of(values: list[float]) -> "Spread | None":
        return Spread(statistics.median(values), min(values), max(values)) if values else None


def ratios(above: list[float], below: list[float]) -> list[float]:
    """Repeat by repeat, so that a machine which drifts changes both sides alike."""
    return [a / b for a, b in zip(above, below, strict=True)] if above and below else []


@dataclass
class Samples:
    """What was not measured is an empty list."""

    tokens_per_s: dict[Run, list[float]] = field(default_factory=lambda: defaultdict(list))
    # Peak resident memory of all ranks together.
    mib: dict[Run, list[float]] = field(default_factory=lambda: defaultdict(list))
    # What sgemm reached on each core just before a workload's runs.
    flops_per_core: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # The same for the faster of oneDNN's BF16 product and ours.
    bf16_flops_per_core: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # Each microbenchmark's counter.
    micro: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    bf16_unit: Bf16Unit = Bf16Unit.NONE

    def ceiling(self, run: Run) -> list[float]:
        """Tokens/s if a step were only its products, and those ran at the best measured speed."""
        per_token = WORKLOADS[run.workload].flops_per_token()
        best = self.flops_per_core if run.precision == "fp32" else self.bf16_flops_per_core
        return [run.ranks * flops / per_token for flops in best[run.workload]]

    def fastest(self, runs: list[Run]) -> Run:
        """By the median: a choice in each repeat would pick the lucky one."""
        return max(runs, key=lambda run: statistics.median(self.tokens_per_s[run] or [0]))
