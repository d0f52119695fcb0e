"""Settings and names as printable text, in which things that differ never look the same."""

import json
from collections.abc import Callable, Iterator, Sequence

from .phases import Phase, changes
from .settings import identity

MISSING = "-"
MAX_WIDTH = 48
_MAX_PHASES = 4


def printable(text: str) -> str:
    """Spells out control and invisible characters, as in \\x1b."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str) -> str:
    """Cuts from the middle, since similar names tend to differ at an end."""
    keep = (MAX_WIDTH - 3) // 2
    return text if len(text) <= MAX_WIDTH else f"{text[:keep]}...{text[-keep:]}"


def _assignments(prefix: str, members: dict[str, object]) -> Iterator[str]:
    for key, value in members.items():
        name = prefix + printable(key)
        if isinstance(value, dict):
            yield from _assignments(f"{name}.", value)
        else:
            yield f"{name}={setting(value)}"


def _rule(rule: dict[str, object]) -> str:
    """As in down_proj:weight.margin=2, or last 2 blocks:precision=bf16."""
    rest = dict(sorted(rule.items()))
    ends = [
        f"{end} block" if count == 1 else f"{end} {setting(count)} blocks"
        for end in ("first", "last")
        if (count := rest.pop(f"{end}_blocks", None)) is not None
    ]
    match = [setting(rest.pop("match"))] if "match" in rest else []
    return ":".join([*([" and ".join(ends)] if ends else []), *match, *_assignments("", rest)])


def _planned_change(change: dict[str, object]) -> str:
    """An entry of a recipe's `phases`, as in bf16 from step 251."""
    rest = dict(sorted(change.items()))
    step = setting(rest.pop("from_step"))
    if rest.get("precision") == "fp8":  # That also turns on an FP4 recipe.
        rest["precision"] = "quantised"
    names = [setting(rest.pop(key)) for key in ("precision", "recipe") if key in rest]
    return " ".join([*names, *_assignments("", rest), f"from step {step}"])


def setting(value: object) -> str:
    if value == "" or value == []:
        return MISSING
    if isinstance(value, list):
        return ",".join(map(setting, value))
    if isinstance(value, dict):
        return _planned_change(value) if "from_step" in value else _rule(value)
    return printable(value) if isinstance(value, str) else json.dumps(value)


def title(key: str) -> str:
    return "planned steps" if key == "steps" else shorten(printable(key.removeprefix("fp8.")))


def _in_order(phases: Sequence[Phase], key: str, form: Callable[[object], str]) -> str:
    return ", ".join(
        (form(phase.settings[key]) if key in phase.settings else MISSING)
        + (f" from step {phase.first_step}" if index else "")
        for index, phase in enumerate(phases)
    )


def _brief(phases: Sequence[Phase], key: str) -> str:
    text = _in_order(phases[:_MAX_PHASES], key, lambda value: shorten(setting(value)))
    return text + (f" and {len(phases) - _MAX_PHASES} more" if phases[_MAX_PHASES:] else "")


def _distinct(exact: list[str], *forms: list[str]) -> list[str]:
    """The first of `forms` that tells apart all that `exact` does, or else `exact`."""
    for texts in forms:
        # Neither a padded cell nor a page shows how many spaces a text has.
        seen = [tuple(text.split()) for text in texts]
        if len(set(seen)) == len(set(zip(seen, exact, strict=True))):
            return texts
    return exact


def of_setting(key: str, runs: Sequence[Sequence[Phase]]) -> list[str]:
    """Each run's value, as in "delayed, bf16 from step 51" if its phases differ."""
    values = [changes(phases, key) for phases in runs]
    return _distinct(
        [_in_order(phases, key, identity) for phases in values],
        [_brief(phases, key) for phases in values],
        [_in_order(phases, key, setting) for phases in values],
    )


def of_names(names: Sequence[str]) -> list[str]:
    whole = [printable(name) for name in names]
    return _distinct([identity(name) for name in names], [shorten(name) for name in whole], whole)
