"""Curves of one run or the mean of several, thinned to a bounded size with their extremes kept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .series import Series, aligned, mean, relative_gap

MAX_BUCKETS = 500


@dataclass
class Curve:
    steps: list[int]
    values: list[list[float]]  # For each of `steps`, the value of each run.
    not_finite: list[int]  # The first such step of each bucket.


def _spans(count: int) -> list[range]:
    width = max(1, math.ceil(count / MAX_BUCKETS))
    return [range(start, min(start + width, count)) for start in range(0, count, width)]


def of_values(series: Sequence[Series]) -> Curve:
    """Keeps both ends, and the lowest and highest value of each bucket at their own steps."""
    steps, runs = aligned([own for own in series if own.steps])
    kept = {0, len(steps) - 1} if steps else set()
    not_finite = []
    for span in _spans(len(steps)):
        rows = zip(*(values[span.start : span.stop] for values in runs), strict=True)
        finite = {i: row for i, row in zip(span, rows, strict=True) if not math.isnan(sum(row))}
        if finite:
            kept.add(min((min(row), i) for i, row in finite.items())[1])
            kept.add(max((max(row), i) for i, row in finite.items())[1])
        else:
            kept.add(span.start)
        if len(finite) < len(span):
            not_finite.append(next(steps[i] for i in span if i not in finite))
    indices = sorted(kept)
    values = [[own[i] for own in runs] for i in indices]
    return Curve([steps[i] for i in indices], values, not_finite)


def of_gaps(pairs: Sequence[tuple[Series, Series]], last: int) -> Curve:
    """The gaps of losses to their references as the table would have given them at each step.

    Keeps the end of each bucket, and its step with the largest difference so that a spike survives.
    """
    steps, losses = aligned([own for pair in pairs if all(s.steps for s in pair) for own in pair])
    paired = list(zip(losses[::2], losses[1::2], strict=True))
    kept = set()
    for span in _spans(len(steps)):
        distances = ((abs(own[i] - other[i]), i) for own, other in paired for i in span)
        kept |= {span[-1], max(distances)[1]}
    indices = sorted(kept)
    windows = [slice(max(0, i + 1 - last), i + 1) for i in indices]
    values = [
        [relative_gap(mean(own[w]), mean(other[w])) for own, other in paired] for w in windows
    ]
    return Curve([steps[i] for i in indices], values, [])
