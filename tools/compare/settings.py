"""What a run was asked to do, as flat keys, and the few of them that tell runs apart."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from .records import CompareError

Settings = dict[str, object]

MAX_SETTINGS = 1024
_MAX_DEPTH = 8
_ROLES = ("input", "weight", "grad_output")
_RESOLVED_BY_FP8 = ("fp8_recipe", "fp8_history", "fp8_margin", "fp8_config")
_IGNORED = (
    "out",
    "fp8_stats",
    "fp8_stats_every",
    "checkpoint_every",
    "resume",
    "export",
    "export_dtype",
    "allow_high_loss",
    "keep_checkpoints",
    "eval_every",
    "eval_only",
    "checkpoint",
    "prompt",
    "epochs",  # `steps` has what they came to.
    *_RESOLVED_BY_FP8,
)
# How a shard8 without these flags ran.
_BEFORE_THE_FLAG: Settings = {
    "reduce": "",
    "reduce_dtype": "fp32",
    "tune_products": False,
    "optimizer": "adamw",
    "adam_beta1": 0.9,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-8,
    "optimizer_state": "fp32",
    "master_dtype": "fp32",
    "offload": "none",
    "min_lr": 0.0,
    "decay_steps": "",
    "lora_rank": 0,
    "lora_alpha": "",
    "lora_targets": "",
    "adapter": "",
    "eval_sequences": "",
}
# What a recipe has unless --fp8_config says otherwise, at its top level or for a role.
_RECIPE_DEFAULTS: Settings = {
    "margin": 0,
    "history": 1024,
    "amax": "largest",
    "start_at_one": False,
    "max_headroom": 10,
    "fast_accumulation": False,
    "emulate": False,
    "head": "bf16",
    "hadamard": True,
    "weight_tiles": True,
    "scale_rounding": "floor",
}
# Keys of which each recipe has its own default.
SET_BY_RECIPE = ("format", "power_of_two")


@dataclass
class Data:
    hash: str


@dataclass
class Record:
    """What run.json says of one start of a run, at its top level or in `phases`."""

    options: dict[str, object]
    data: Data | None = None
    val_data: Data | None = None
    fp8: dict[str, object] | None | msgspec.UnsetType = msgspec.UNSET
    attention: str = "tiled"


def _flatten(path: str, key: str, value: object, into: Settings, depth: int = 0) -> None:
    _check_depth(path, value, depth)
    if isinstance(value, dict):
        for name, part in value.items():
            _flatten(path, f"{key}.{name}" if key else name, part, into, depth + 1)
        return
    # Then 1 and 1.0 have the same `identity`.
    into[key] = int(value) if isinstance(value, float) and _is_count(value) else value
    if len(into) > MAX_SETTINGS:
        raise CompareError(f"{path} has more than {MAX_SETTINGS} settings")


def _is_count(value: float) -> bool:
    return value.is_integer() and abs(value) < 2**53


def _check_depth(path: str, value: object, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise CompareError(f"{path} has a setting nested more than {_MAX_DEPTH} deep")
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _check_depth(path, part, depth + 1)


def _recipe(record: Record) -> dict[str, object]:
    if record.fp8 is not msgspec.UNSET:
        return record.fp8 or {}
    # Without the resolved recipe, only the options tell FP8 runs apart.
    options = record.options
    if options.get("precision") != "fp8":
        return {}
    role = {key: options[f"fp8_{key}"] for key in ("history", "margin") if f"fp8_{key}" in options}
    return {"recipe": options.get("fp8_recipe", "delayed"), **dict.fromkeys(_ROLES, role)}


def from_record(path: str, record: Record, model: dict[str, object]) -> Settings:
    """Options, then `fp8.*` and `model.*`. `data` and `val_data` are hashes, not paths."""
    for key in ("seed", "steps"):
        if type(record.options.get(key, 0)) is not int:
            raise CompareError(f"{path}: options.{key} is not an integer")
    settings: Settings = {}
    # What ran matters, and not whether `auto` chose it.
    options = _BEFORE_THE_FLAG | record.options | {"attention": record.attention}
    _flatten(path, "", {k: v for k, v in options.items() if k not in _IGNORED}, settings)
    settings["data"] = record.data.hash if record.data else None
    settings["val_data"] = record.val_data.hash if record.val_data else None
    _flatten(path, "fp8", _recipe(record), settings)
    for role in _ROLES:
        # A shard8 that did not write the key had no cap.
        if f"fp8.{role}.history" in settings:
            settings.setdefault(f"fp8.{role}.max_headroom", None)
    if "fp8.recipe" in settings:
        settings.setdefault("fp8.head", "bf16")
    _flatten(path, "model", model, settings)
    return settings


def identity(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def is_default(key: str, run: Settings) -> bool:
    """Whether a setting goes without saying. `run` is one of `Columns.values`."""
    value = run.get(key, "")
    if value == "" or value == []:
        return True
    if key == "fp8.stochastic_rounding":
        return value is None or value == (run["recipe"] == "nvfp4")
    name = key.rpartition(".")[2] if key.startswith("fp8.") else key
    defaults = _RECIPE_DEFAULTS if key.startswith("fp8.") else _BEFORE_THE_FLAG
    return name in defaults and value == defaults[name]


def _keys(runs: Sequence[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run))


def _varies(key: str, runs: Sequence[Settings]) -> bool:
    """Whether the runs that have the setting disagree."""
    return len({identity(run[key]) for run in runs if key in run}) > 1


def common(runs: Sequence[Settings]) -> Settings:
    """The settings that every run has, with the same value."""
    return {
        key: value
        for key, value in runs[0].items()
        if all(key in run for run in runs) and not _varies(key, runs)
    }


def _shortened(runs: Sequence[Settings]) -> list[Settings]:
    """Merges precision and recipe into `recipe`, and an option that all roles share into one."""
    short = []
    for run in runs:
        rest = dict(run)
        recipe = rest.pop("fp8.recipe", rest.pop("precision", None))
        custom = rest.pop("fp8.custom", None)
        # Having no validation data or no rules reads the same under every recipe.
        rest["val_data"] = rest["val_data"] or ""
        rest.setdefault("fp8.layers", [])
        if rest.get("fp8.format") is None:  # The FP4 recipes have no choice of format.
            rest.pop("fp8.format", None)
        short.append({"recipe": f"{recipe}+{custom}" if custom else recipe, **rest})
    prefix = f"fp8.{_ROLES[0]}."
    for option in [key.removeprefix(prefix) for key in _keys(runs) if key.startswith(prefix)]:
        keys = [f"fp8.{role}.{option}" for role in _ROLES]
        if all(len({identity(run.get(key)) for key in keys}) == 1 for run in short):
            for run in short:
                for key in keys:
                    if key in run:
                        run[f"fp8.{option}"] = run.pop(key)
    return short


def _follows(key: str, leader: str, runs: Sequence[Settings]) -> bool:
    """Whether runs with the same `leader` always agree on `key`, or all lack it."""
    pairs = {(identity(run.get(leader)), key in run, identity(run.get(key))) for run in runs}
    return len(pairs) == len({pair[0] for pair in pairs})


def _worth_a_note(key: str, run: Settings, varies: bool) -> bool:
    if key.endswith(SET_BY_RECIPE):
        return varies and key in run
    return not is_default(key, run)


@dataclass
class Columns:
    keys: list[str]
    values: list[Settings]  # For each of the given settings. It may lack some of `keys`.
    by_recipe: dict[str, Settings]  # What differs, but only from one recipe to another.


def columns(runs: Sequence[Settings]) -> Columns:
    """The settings that tell `runs` apart, except `steps`: tables show how far a run got."""
    short = _shortened(runs)
    result = Columns([], short, {})
    shared = common(short)
    for key in _keys(short):
        if key == "steps" or key in shared:
            continue
        if key.startswith("fp8.") and _follows(key, "recipe", short):
            varies = _varies(key, short)
            for run in short:
                if _worth_a_note(key, run, varies):
                    result.by_recipe.setdefault(str(run["recipe"]), {})[key] = run[key]
        elif not (key.startswith("model.") and _follows(key, "model", short)):
            result.keys.append(key)
    result.keys.sort(key=lambda key: key == "seed")
    return result
