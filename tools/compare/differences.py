"""How runs differ, in words: a cell for each setting of a run, and a short label for a group."""

from collections import Counter
from collections.abc import Sequence

from . import labels, settings
from .phases import Phase, changes
from .runs import Run
from .summary import Summary


class Differences:
    def __init__(self, runs: Sequence[Run]) -> None:
        self._shown = settings.columns([phase.settings for run in runs for phase in run.phases])
        values = iter(self._shown.values)
        self._phases = [[Phase(p.first_step, next(values)) for p in run.phases] for run in runs]
        replanned = any(len(changes(run.phases, "steps")) > 1 for run in runs)
        self.keys = self._shown.keys + ["steps"] * replanned

    def cells(self, key: str) -> list[str]:
        """One for each run."""
        return labels.of_setting(key, self._phases)

    def is_numeric(self, key: str) -> bool:
        return all(type(own.get(key, 0)) in (int, float) for own in self._shown.values)

    def recipe_notes(self) -> list[str]:
        """What differs only from one recipe to another, and so has none of `keys`."""
        recipes: dict[str, list[str]] = {}
        for recipe, implied in self._shown.by_recipe.items():
            parts = (f"{labels.title(k)}={labels.setting(value)}" for k, value in implied.items())
            recipes.setdefault(" ".join(parts), []).append(labels.printable(recipe))
        return [f"{', '.join(names)}: {text}" for text, names in recipes.items()]

    def _needs_saying(self, key: str, own: settings.Settings) -> bool:
        if settings.is_default(key, own):
            return False
        if not (key.startswith("fp8.") and key.endswith(settings.SET_BY_RECIPE)):
            return True
        peers = [other for other in self._shown.values if other["recipe"] == own["recipe"]]
        return any(other.get(key) != own[key] for other in peers)

    def labels(self) -> list[str]:
        """For each run, its recipe and what else sets it apart, other than its seed."""
        words = [[recipe] for recipe in self.cells("recipe")]
        implied = [key for own in self._shown.by_recipe.values() for key in own]
        for key in dict.fromkeys(self.keys + implied):
            if key in ("recipe", "seed"):
                continue
            prefix = "then " if key == "fp8.phases" else f"{labels.title(key)}="
            for own, phases, cell in zip(words, self._phases, self.cells(key), strict=True):
                if any(self._needs_saying(key, phase.settings) for phase in phases):
                    own.append(prefix + cell)
        return [" ".join(own) for own in words]


def group_labels(summary: Summary) -> list[str]:
    """As in "nvfp4 hadamard=false". Groups that would read alike also name their first run."""
    runs = [row.run for row in summary.rows]
    of_runs = Differences(runs).labels()
    firsts = [group.members[0] for group in summary.groups]
    uses = Counter(tuple(of_runs[first].split()) for first in firsts)
    return [
        of_runs[first]
        if uses[tuple(of_runs[first].split())] == 1
        else f"{of_runs[first]} ({labels.printable(runs[first].name)})"
        for first in firsts
    ]
