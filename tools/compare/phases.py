"""The stretches of a run's steps that had the same settings."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from . import settings
from .records import CompareError


@dataclass(kw_only=True)
class _PhaseRecord(settings.Record):
    first_step: Annotated[int, msgspec.Meta(ge=1)]
    version: str | None = None


@dataclass
class RunRecord(settings.Record):
    """The parts of run.json that a comparison uses."""

    model: dict[str, object] = field(default_factory=dict)
    phases: list[_PhaseRecord] | msgspec.UnsetType = msgspec.UNSET

    @property
    def may_hide_phases(self) -> bool:
        """Whether the run may have been resumed by a shard8 that recorded only the latest start."""
        if not self.phases:
            return self.options.get("resume") is True
        return self.phases[0].version is None and self.phases[0].options.get("resume") is True


@dataclass
class Phase:
    first_step: int
    settings: settings.Settings


@dataclass
class History:
    """What run.json says, before it is known which steps were logged."""

    latest: settings.Settings
    starts: list[Phase]  # Oldest first.
    may_hide_phases: bool
    stats_every: int  # The largest --fp8_stats_every of any start.


def from_record(path: str, record: RunRecord) -> History:
    latest = settings.from_record(path, record, record.model)
    if record.phases == []:
        raise CompareError(f"{path}: phases is empty")
    starts = []
    for index, phase in enumerate(record.phases or ()):
        own = settings.from_record(f"{path}: phases[{index}]", phase, record.model)
        starts.append(Phase(phase.first_step, own))
    every = [start.options.get("fp8_stats_every") for start in (record, *(record.phases or ()))]
    stats_every = max([1, *(steps for steps in every if isinstance(steps, int))])
    return History(latest, starts or [Phase(1, latest)], record.may_hide_phases, stats_every)


def _logged(starts: Sequence[Phase], steps: Sequence[int]) -> list[Phase]:
    """A start from an older checkpoint replaces the steps after it, whichever phase had them."""
    logged = []
    end = math.inf
    for start in reversed(starts):
        if bisect_left(steps, start.first_step) < bisect_left(steps, end):
            logged.append(start)
        end = min(end, start.first_step)
    return logged[::-1]


def resolve(history: History, steps: Sequence[int]) -> list[Phase]:
    """At least one phase. Starts that logged none of `steps` or changed nothing are left out."""
    starts = _logged(history.starts, steps) or [Phase(1, history.latest)]
    planned = {key: value for key, value in starts[-1].settings.items() if key == "steps"}
    phases: list[Phase] = []
    for start in starts:
        own = start.settings
        # Any other schedule makes the learning rate depend on the planned steps.
        if own.get("lr_schedule", "constant") == "constant":
            own = own | planned
        if not phases or settings.identity(own) != settings.identity(phases[-1].settings):
            phases.append(Phase(start.first_step, own))
    return phases


def changes(phases: Sequence[Phase], key: str) -> list[Phase]:
    """The first phase and each that changed `key`, with no other setting."""
    result: list[Phase] = []
    for phase in phases:
        own = {key: phase.settings[key]} if key in phase.settings else {}
        if not result or settings.identity(own) != settings.identity(result[-1].settings):
            result.append(Phase(phase.first_step, own))
    return result


def group_key(phases: Sequence[Phase]) -> str:
    """The same for runs that differ only by seed. Where a run changed its seed still counts."""
    seeds: dict[object, int] = {}
    parts = []
    for phase in phases:
        seed = seeds.setdefault(phase.settings.get("seed"), len(seeds))
        parts.append((phase.first_step, phase.settings | {"seed": seed}))
    return settings.identity(parts)


def pair_key(phases: Sequence[Phase]) -> str:
    """The same for runs whose phases start at the same steps, with the same seeds."""
    return settings.identity([(phase.first_step, phase.settings.get("seed")) for phase in phases])
