"""Ranks a run's tensors by how much their casts lose."""

from collections.abc import Mapping
from dataclasses import dataclass

from .fp8_stats import Grid, Tensor, snr_db

USUAL_COUNT = 3
FEW_RUNS = 4


@dataclass
class Suspect:
    """A tensor that is among the worst by some measure, with its means over the run's steps."""

    tensor: str
    formats: list[str]
    snr_db: float | None  # Of the mean noise, in which a few ruined steps count for much.
    underflowed: float | None
    saturated: float | None
    worst_by: list[str]  # Which of the three members above put the tensor on the list.


def _measures(tensor: Tensor) -> dict[str, float]:
    """Larger is worse."""
    return {
        "snr_db": tensor.mean_noise.value or 0,
        "underflowed": tensor.mean_underflowed.value or 0,
        "saturated": tensor.mean_saturated.value or 0,
    }


def _damage(tensor: Tensor) -> tuple[float, float]:
    """The noise, and then the share of elements out of range, which stands in for a missing SNR.

    Both are 1 for a tensor that underflows wholly, and 0 for a tensor of zeros.
    """
    noise, underflowed, saturated = _measures(tensor).values()
    return noise or underflowed + saturated, underflowed + saturated


def of_run(grid: Grid, count: int) -> list[Suspect]:
    """The `count` worst tensors by each measure, each tensor once, the most damaged first."""
    names = sorted(grid.tensors, key=lambda name: _damage(grid.tensors[name]), reverse=True)
    measures = {name: _measures(grid.tensors[name]) for name in names}
    reasons: dict[str, list[str]] = {name: [] for name in names}
    for key in ("snr_db", "underflowed", "saturated"):
        harmed = {name: own[key] for name, own in measures.items() if own[key] > 0}
        for name in sorted(harmed, key=harmed.__getitem__, reverse=True)[:count]:
            reasons[name].append(key)
    suspects = []
    for name in filter(reasons.__getitem__, names):
        tensor = grid.tensors[name]
        noise = tensor.mean_noise.value
        suspects.append(
            Suspect(
                tensor=name,
                formats=tensor.formats,
                snr_db=snr_db(noise) if noise else None,
                underflowed=tensor.mean_underflowed.value,
                saturated=tensor.mean_saturated.value,
                worst_by=reasons[name],
            )
        )
    return suspects


def by_run(grids: Mapping[str, Grid], count: int | None) -> dict[str, list[Suspect]]:
    """By the name of the run, starting with the run that has the most damaged tensor.

    Runs with nothing to list are left out.
    """
    if count is None:
        count = USUAL_COUNT if len(grids) <= FEW_RUNS else 1
    damage = {name: max(map(_damage, grid.tensors.values())) for name, grid in grids.items()}
    names = sorted(grids, key=damage.__getitem__, reverse=True)
    return {name: suspects for name in names if (suspects := of_run(grids[name], count))}
