"""The summary as strict JSON, in which a figure that is missing or not finite is null."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict

from . import differences, settings
from .runs import Run
from .summary import Spread, Summary
from .worst import Suspect


def _strict(value: object) -> object:
    if isinstance(value, dict):
        return {key: _strict(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_strict(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _phases(run: Run, without: Collection[str]) -> list[dict[str, object]]:
    return [
        {
            "first_step": phase.first_step,
            "settings": {k: v for k, v in phase.settings.items() if k not in without},
        }
        for phase in run.phases
    ]


def _spread(spread: Spread | None) -> dict[str, object] | None:
    return asdict(spread) if spread else None


def render(
    summary: Summary, worst: Mapping[str, Sequence[Suspect]], warnings: Sequence[str]
) -> str:
    """`worst` has the worst tensors of runs, by the name of the run."""
    rows = summary.rows
    common = settings.common([phase.settings for row in rows for phase in row.run.phases])
    own = [{k: v for k, v in row.run.settings.items() if k not in common} for row in rows]
    runs = [
        {
            "name": row.run.name,
            "settings": own[index],
            "phases": _phases(row.run, common),
            "group": row.group,
            "steps": len(row.run.steps),
            "unfinished": row.run.unfinished,
            "final_loss": row.train.final,
            "gap": row.train.gap,
            "paired_with": row.partner.name if row.partner else None,
            "paired_gap": row.train.paired_gap,
            "val_step": row.run.val_loss.last_step or None,
            "val_loss": row.val.final,
            "val_gap": row.val.gap,
            "paired_val_gap": row.val.paired_gap,
            "tokens": row.run.tokens,
            "elapsed_s": row.run.elapsed_s,
            "tokens_per_s": row.run.tokens_per_s,
            "skipped": row.run.skipped,
            "non_finite_losses": len(row.run.loss.not_finite()),
            "worst_tensors": [asdict(suspect) for suspect in worst.get(row.run.name, ())],
        }
        for index, row in enumerate(rows)
    ]
    groups = [
        {
            "label": label,
            "runs": [rows[index].run.name for index in group.members],
            "seeds": [rows[index].run.settings.get("seed") for index in group.members],
            "settings": {k: v for k, v in own[group.members[0]].items() if k != "seed"},
            "phases": _phases(rows[group.members[0]].run, {*common, "seed"}),
            "last_step": group.train.last_step,
            "final_loss": _spread(group.train.loss),
            "pairs": group.train.pairs,
            "paired_gap": _spread(group.train.paired_gap),
            "val_step": group.val.last_step or None,
            "val_loss": _spread(group.val.loss),
            "val_pairs": group.val.pairs,
            "paired_val_gap": _spread(group.val.paired_gap),
        }
        for group, label in zip(summary.groups, differences.group_labels(summary), strict=True)
    ]
    report = {
        "last": summary.last,
        "reference": rows[0].run.name,
        "worst_run": summary.worst_first()[0].run.name,
        "common_settings": common,
        "runs": runs,
        "groups": groups,
        "warnings": list(warnings),
    }
    return json.dumps(_strict(report), indent=2, allow_nan=False) + "\n"
