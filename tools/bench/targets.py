"""The speed targets: what each needs to be run, and how it follows from the samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from .processor import Bf16Unit
from .samples import Samples, Spread, ratios
from .workloads import FP4_RECIPES, FP8_RECIPES, Run

# "Flat" and "linear" allow this much growth over a hundredfold size, for what leaves the caches.
# Anything quadratic is far beyond it.
MAX_GROWTH = 2.0


@dataclass(frozen=True)
class Result:
    name: str
    spread: Spread | None  # None if it needs the peer, and that was not run.
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.spread is None:
            return None
        if self.at_least is not None:
            return self.spread.median >= self.at_least
        return None if self.at_most is None else self.spread.median <= self.at_most


@dataclass(frozen=True)
class Group:
    results: Callable[[Samples], Iterator[Result]]
    runs: tuple[Run, ...] = ()
    micro: str = ""  # A family of microbenchmarks.


def _peers(run: Run) -> list[Run]:
    return [replace(run, side="eager"), replace(run, side="compiled")]


def _ratio(samples: Samples, run: Run, others: list[Run]) -> Spread | None:
    """`run` over the fastest of `others`."""
    speeds = samples.tokens_per_s
    return Spread.of(ratios(speeds[run], speeds[samples.fastest(others)]))


def _faster(name: str, run: Run, others: list[Run], at_least: float) -> Group:
    def results(samples: Samples) -> Iterator[Result]:
        yield Result(name, _ratio(samples, run, others), at_least)

    return Group(results, (run, *others))


def _over_peer(workload: str, in_fp32: float | None, with_dot_products: float) -> Group:
    """The targets for BF16 and FP8 depend on the processor's BF16 unit."""
    fp32, bf16, fp8 = (Run(workload, precision) for precision in ("fp32", "bf16", "fp8"))
    peers = _peers(fp32) + _peers(bf16)

    def results(samples: Samples) -> Iterator[Result]:
        narrow = {Bf16Unit.AMX: 1.5, Bf16Unit.DOT_PRODUCTS: with_dot_products}.get(
            samples.bf16_unit
        )
        for name, run, others, at_least in (
            ("FP32 over PyTorch's FP32", fp32, _peers(fp32), in_fp32),
            ("BF16 over PyTorch's BF16", bf16, _peers(bf16), narrow),
            ("FP8 over PyTorch's BF16", fp8, _peers(bf16), narrow),
            ("FP8 over PyTorch's fastest", fp8, peers, None),
            ("FP8 over FP32", fp8, [fp32], None if narrow else 0.95),
        ):
            yield Result(f"{workload}: {name}", _ratio(samples, run, others), at_least)

    return Group(results, (fp32, bf16, fp8, *peers))


def _over_torchao() -> Group:
    run = Run("small", "fp8")

    def results(samples: Samples) -> Iterator[Result]:
        for peer in _peers(run):
            name = f"small: FP8 over torchao's emulation, {peer.side}"
            yield Result(name, _ratio(samples, run, [peer]), 1.6)

    return Group(results, (run, *_peers(run)))


def _fp8_over_fp32(unit: Bf16Unit) -> float:
    """With a BF16 unit, every recipe must gain."""
    return 1.0 if unit in (Bf16Unit.AMX, Bf16Unit.DOT_PRODUCTS) else 0.95


def _recipes_over(
    precision: str, recipes: tuple[str, ...], at_least: Callable[[Bf16Unit], float]
) -> Group:
    pairs = [
        (Run(workload, recipe), Run(workload, precision))
        for workload in ("tiny", "small", "wide")
        for recipe in recipes
    ]

    def results(samples: Samples) -> Iterator[Result]:
        for run, other in pairs:
            name = f"{run.workload}: {run.precision} over {precision.upper()}"
            yield Result(name, _ratio(samples, run, [other]), at_least(samples.bf16_unit))

    return Group(results, tuple(run for pair in pairs for run in pair))


def _memory(samples: Samples) -> Iterator[Result]:
    yield Result("wide: peak MiB", Spread.of(samples.mib[Run("wide")]), at_most=1200)
    yield Result("wide: peak MiB of eager PyTorch", Spread.of(samples.mib[_peers(Run("wide"))[0]]))


def _overhead(samples: Samples) -> Iterator[Result]:
    for ranks, label in ((1, "one rank"), (2, "two ranks")):
        times = {
            units: [1e6 * time for time in samples.micro[f"runtime/ranks:{ranks}/units:{units}"]]
            for units in (100, 1000, 10000)
        }
        for units, values in times.items():
            name = f"runtime, {label}: microseconds per unit at {units:,}"
            yield Result(name, Spread.of(values), at_most=5)
        growth = Spread.of(ratios(times[10000], times[100]))
        yield Result(f"runtime, {label}: at 10,000 over at 100", growth, at_most=MAX_GROWTH)


def _setup(samples: Samples) -> Iterator[Result]:
    for shape in ("many_units", "one_unit"):
        few, many = (samples.micro[f"setup/{shape}/params:{count}"] for count in (1000, 100000))
        name = f"set-up, {shape.replace('_', ' ')}"
        each = Spread.of([1e6 * time for time in many])
        yield Result(f"{name}: microseconds per parameter at 100,000", each)
        growth = Spread.of(ratios(many, few))
        yield Result(f"{name}: at 100,000 over at 1,000", growth, at_most=MAX_GROWTH)


def _cast(samples: Samples) -> Iterator[Result]:
    for place in ("in_cache", "in_memory"):
        for dtype in ("fp32", "bf16"):
            for kind in ("plain", "transposing"):
                stem = f"cast/{place}/{dtype}"
                values = ratios(samples.micro[f"{stem}/{kind}"], samples.micro[f"{stem}/memcpy"])
                name = f"{kind} cast of {dtype.upper()} {place.replace('_', ' ')}: over memcpy"
                yield Result(name, Spread.of(values), at_least=0.5 if kind == "plain" else None)


GROUPS = {
    "tiny": _over_peer("tiny", 1.7, 3.5),
    "small": _over_peer("small", 1.3, 1.9),
    "wide": _over_peer("wide", 2.2, 3.2),
    "135m": _over_peer("135m", None, 2.2),
    "fp8": _over_torchao(),
    "recipes": _recipes_over("fp32", FP8_RECIPES, _fp8_over_fp32),
    "fp4": _recipes_over("fp8", FP4_RECIPES, lambda _: 0.5),
    "bf16": _faster("small: BF16 over FP32", Run("small", "bf16"), [Run("small")], 0.9),
    "memory": Group(_memory, (Run("wide"), Run("wide", side="eager"))),
    "ranks": _faster(
        "small: two ranks over one", Run("small"), [Run("small", side="one_rank")], 1.8
    ),
    "mpi": _faster("wide: MPI processes over threads", Run("wide", side="mpi"), [Run("wide")], 0.9),
    "overhead": Group(_overhead, micro="runtime"),
    "setup": Group(_setup, micro="setup"),
    "cast": Group(_cast, micro="cast"),
}
