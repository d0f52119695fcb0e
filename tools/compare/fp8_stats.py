"""Streams fp8.jsonl into a bounded grid of tensors and buckets of steps, keeping the maxima.

A tensor's *noise* is the energy of its quantisation error over its own: 10^(-snr_db / 10).
"""

import math
import os
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from .records import CompareError, Warn, read_lines
from .runs import MAX_STEP_NUMBER, Run

MAX_TENSORS = 8192
MAX_NAME_LENGTH = 256
MAX_BUCKETS = 384  # Fewer than a heat map has pixels, so that no bucket goes undrawn.
# Of tensors and buckets of steps, shared by all runs. A cell takes up to about 35 bytes of page.
MAX_CELLS = 750_000

_LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0}
_MAX_DECIBELS = 1000.0  # Either way. It keeps the noise, and sums of it, above zero and finite.
_NONE = -1.0  # Loses to every real value in a maximum.


@dataclass(slots=True)
class Line:
    step: int
    tensor: str
    format: Literal["e4m3", "e5m2", "e2m1"]
    amax: float | None
    scale: float | None = None
    scale_min: float | None = None
    saturated: float | None = None
    underflowed: float | None = None
    snr_db: float | None = None


@dataclass(slots=True)
class Mean:
    total: float = 0
    count: int = 0

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


def snr_db(noise: float) -> float:
    return round(-10 * math.log10(noise), 2) + 0.0  # Adding zero removes the sign of -0.0.


def _record(value: float, maxima: "array[float]", bucket: int, mean: Mean) -> None:
    mean.total += value
    mean.count += 1
    if value > maxima[bucket]:
        maxima[bucket] = value


class Tensor:
    """One value of each series for each bucket; negative where the bucket has none."""

    def __init__(self) -> None:
        self.formats: list[str] = []  # In order of first use.
        self.amax = array("d")  # The largest finite one.
        self.limit = array("d")  # Of the step of `amax`, so that the two can be compared.
        self.excess = array("d")  # The largest amax / limit of any step.
        self.saturated = array("d")
        self.underflowed = array("d")
        self.noise = array("d")
        self.not_finite: set[int] = set()  # The buckets with such an amax.
        # Over the steps that have a value.
        self.mean_saturated, self.mean_underflowed, self.mean_noise = Mean(), Mean(), Mean()

    def _series(self) -> "tuple[array[float], ...]":
        return self.amax, self.limit, self.excess, self.saturated, self.underflowed, self.noise

    def grow(self, buckets: int) -> None:
        for series in self._series():
            series.extend([_NONE] * (buckets - len(series)))

    def add(self, bucket: int, line: Line) -> None:
        if bucket >= len(self.amax):
            self.grow(bucket + 1)
        if line.format not in self.formats:
            self.formats.append(line.format)
        amax, scale = line.amax, line.scale or line.scale_min
        limit = _LARGEST[line.format] / scale if scale else _NONE
        if amax is None:
            self.not_finite.add(bucket)
            if self.amax[bucket] < 0:
                self.limit[bucket] = limit
        else:
            if amax > self.amax[bucket]:
                self.amax[bucket] = amax
                self.limit[bucket] = limit
            if scale and amax / limit > self.excess[bucket]:
                self.excess[bucket] = amax / limit
        if line.saturated is not None:
            _record(line.saturated, self.saturated, bucket, self.mean_saturated)
        if line.underflowed is not None:
            _record(line.underflowed, self.underflowed, bucket, self.mean_underflowed)
        if line.snr_db is not None:
            decibels = max(-_MAX_DECIBELS, min(line.snr_db, _MAX_DECIBELS))
            _record(10 ** (-decibels / 10), self.noise, bucket, self.mean_noise)

    def merge(self, factor: int) -> None:
        """Makes one bucket of every `factor`."""
        end = len(self.amax)
        spans = [range(start, min(start + factor, end)) for start in range(0, end, factor)]
        peaks = [max(span, key=self.amax.__getitem__) for span in spans]
        for series in (self.amax, self.limit):
            series[:] = array("d", (series[peak] for peak in peaks))
        for series in (self.excess, self.saturated, self.underflowed, self.noise):
            series[:] = array("d", (max(series[span.start : span.stop]) for span in spans))
        self.not_finite = {bucket // factor for bucket in self.not_finite}


@dataclass
class Grid:
    """Bucket `b` holds the steps from `b * width + 1` to `(b + 1) * width`."""

    tensors: dict[str, Tensor]
    width: int = 1
    last_step: int = 0
    filled: set[int] = field(default_factory=set)  # The buckets in which some tensor has a line.

    @property
    def buckets(self) -> int:
        return math.ceil(self.last_step / self.width)

    def merge(self, factor: int) -> None:
        if factor > 1:
            self.width *= factor
            self.filled = {bucket // factor for bucket in self.filled}
            for tensor in self.tensors.values():
                tensor.merge(factor)


def _layer(name: str) -> float:
    number = re.search(r"[0-9]+", name)
    return int(number[0]) if number else math.inf


def path_of(run: Run) -> str:
    return os.path.join(run.folder, "fp8.jsonl")


def read_stats(path: str, warn: Warn) -> Iterator[tuple[int, Line]]:
    """Streams line numbers and lines."""
    for number, line in read_lines(path, Line, warn):
        if not 1 <= line.step <= MAX_STEP_NUMBER:
            raise CompareError(f"{path}:{number}: step {line.step} is out of range")
        yield number, line


def read(path: str, max_cells: int, warn: Warn) -> Grid:
    """Tensors come in order of layer, and within a layer in the order of the file.

    The grid has at most `max_cells` cells, or one for each tensor if that is more.
    """
    grid = Grid({})
    for number, line in read_stats(path, warn):
        if line.step > grid.last_step:
            grid.last_step = line.step
            while grid.buckets > MAX_BUCKETS:
                grid.merge(2)
        tensor = grid.tensors.get(line.tensor)
        if tensor is None:
            if len(grid.tensors) == MAX_TENSORS:
                raise CompareError(f"{path}:{number}: more than {MAX_TENSORS} tensors")
            if len(line.tensor) > MAX_NAME_LENGTH:
                raise CompareError(f"{path}:{number}: a name of over {MAX_NAME_LENGTH} characters")
            tensor = grid.tensors[line.tensor] = Tensor()
        bucket = (line.step - 1) // grid.width
        grid.filled.add(bucket)
        tensor.add(bucket, line)
    if grid.tensors:
        grid.merge(math.ceil(grid.buckets / max(1, max_cells // len(grid.tensors))))
    for tensor in grid.tensors.values():
        tensor.grow(grid.buckets)
    grid.tensors = dict(sorted(grid.tensors.items(), key=lambda item: _layer(item[0])))
    return grid
