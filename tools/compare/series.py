"""A quantity over a run's steps, and the arithmetic that compares such quantities."""

import math
from array import array
from collections.abc import Sequence
from itertools import compress


class Series:
    def __init__(self) -> None:
        self.steps = array("q")  # Rising.
        self.values = array("d")  # One for each of `steps`; NaN where it was not finite.

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)

    @property
    def last_step(self) -> int:
        return self.steps[-1] if self.steps else 0

    def not_finite(self) -> list[int]:
        """The steps of such values."""
        return list(compress(self.steps, map(math.isnan, self.values)))


def aligned(series: Sequence[Series]) -> tuple[Sequence[int], list[Sequence[float]]]:
    """The steps that all of `series` have, and the values of each at those steps."""
    if not series:
        return [], []
    steps = min((own.steps for own in series), key=len)
    if all(own.steps[: len(steps)] == steps for own in series):
        return steps, [own.values[: len(steps)] for own in series]
    shared = set(steps).intersection(*(own.steps for own in series))
    return sorted(shared), [
        array("d", compress(own.values, map(shared.__contains__, own.steps))) for own in series
    ]


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def relative_gap(loss: float, reference: float) -> float:
    if loss == reference:
        return 0.0
    return (loss - reference) / abs(reference) if reference else math.nan
