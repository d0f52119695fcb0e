"""Streams fp8.jsonl into a bounded grid of tensors and buckets of steps, keeping the maxima."""

import math
import re
from array import array
from dataclasses import dataclass
from typing import Literal

from .records import CompareError, Warn, read_lines
from .runs import MAX_STEP_NUMBER

MAX_TENSORS = 8192
MAX_NAME_LENGTH = 256
MAX_BUCKETS = 384  # Fewer than a heat map has pixels, so that no bucket goes undrawn.

_FP8_MAX = {"e4m3": 448.0, "e5m2": 57344.0}
_NONE = -1.0  # Loses to every real value in a maximum.


@dataclass(slots=True)
class _Line:
    step: int
    tensor: str
    format: Literal["e4m3", "e5m2"]
    amax: float | None
    scale: float | None = None
    scale_min: float | None = None
    saturated: float | None = None
    underflowed: float | None = None


class Tensor:
    """One value of each series for each bucket; negative where the bucket has none."""

    def __init__(self, fp8_format: str) -> None:
        self.format = fp8_format
        self.amax = array("d")  # The largest finite one.
        self.limit = array("d")  # Of the step of `amax`, so that the two can be compared.
        self.excess = array("d")  # The largest amax / limit of any step.
        self.saturated = array("d")
        self.underflowed = array("d")
        self.not_finite: set[int] = set()  # The buckets with such an amax.

    def _series(self) -> "tuple[array[float], ...]":
        return self.amax, self.limit, self.excess, self.saturated, self.underflowed

    def grow(self, buckets: int) -> None:
        for series in self._series():
            series.extend([_NONE] * (buckets - len(series)))

    def add(self, bucket: int, line: _Line) -> None:
        if bucket >= len(self.amax):
            self.grow(bucket + 1)
        amax, scale = line.amax, line.scale or line.scale_min
        limit = _FP8_MAX[line.format] / scale if scale else _NONE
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
        if line.saturated is not None and line.saturated > self.saturated[bucket]:
            self.saturated[bucket] = line.saturated
        if line.underflowed is not None and line.underflowed > self.underflowed[bucket]:
            self.underflowed[bucket] = line.underflowed

    def merge(self, factor: int) -> None:
        """Makes one bucket of every `factor`."""
        end = len(self.amax)
        spans = [range(start, min(start + factor, end)) for start in range(0, end, factor)]
        peaks = [max(span, key=self.amax.__getitem__) for span in spans]
        for series in (self.amax, self.limit):
            series[:] = array("d", (series[peak] for peak in peaks))
        for series in (self.excess, self.saturated, self.underflowed):
            series[:] = array("d", (max(series[span.start : span.stop]) for span in spans))
        self.not_finite = {bucket // factor for bucket in self.not_finite}


@dataclass
class Grid:
    """Bucket `b` holds the steps from `b * width + 1` to `(b + 1) * width`."""

    tensors: dict[str, Tensor]
    width: int = 1
    last_step: int = 0

    @property
    def buckets(self) -> int:
        return math.ceil(self.last_step / self.width)

    def merge(self, factor: int) -> None:
        if factor > 1:
            self.width *= factor
            for tensor in self.tensors.values():
                tensor.merge(factor)


def _layer(name: str) -> float:
    number = re.search(r"[0-9]+", name)
    return int(number[0]) if number else math.inf


def read(path: str, max_cells: int, warn: Warn) -> Grid:
    """Tensors come in order of layer, and within a layer in the order of the file.

    The grid has at most `max_cells` cells, or one for each tensor if that is more.
    """
    grid = Grid({})
    for number, line in read_lines(path, _Line, warn):
        if not 1 <= line.step <= MAX_STEP_NUMBER:
            raise CompareError(f"{path}:{number}: step {line.step} is out of range")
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
            tensor = grid.tensors[line.tensor] = Tensor(line.format)
        tensor.add((line.step - 1) // grid.width, line)
    if grid.tensors:
        grid.merge(math.ceil(grid.buckets / max(1, max_cells // len(grid.tensors))))
    for tensor in grid.tensors.values():
        tensor.grow(grid.buckets)
    grid.tensors = dict(sorted(grid.tensors.items(), key=lambda item: _layer(item[0])))
    return grid
