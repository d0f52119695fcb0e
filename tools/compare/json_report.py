"""The summary as strict JSON, in which a figure that is missing or not finite is null."""

import json
import math
from collections.abc import Collection, Sequence
from dataclasses import asdict

from . import settings
from .runs import Run
from .summary import Summary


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


def render(summary: Summary, warnings: Sequence[str]) -> str:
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
            "final_loss": row.final_loss,
            "gap": row.gap,
            "paired_with": row.partner.name if row.partner else None,
            "paired_gap": row.paired_gap,
            "tokens_per_s": row.run.tokens_per_s,
            "skipped": row.run.skipped,
            "non_finite_losses": sum(map(math.isnan, row.run.losses)),
        }
        for index, row in enumerate(rows)
    ]
    groups = [
        {
            "runs": [rows[index].run.name for index in group.members],
            "seeds": [rows[index].run.settings.get("seed") for index in group.members],
            "settings": {k: v for k, v in own[group.members[0]].items() if k != "seed"},
            "phases": _phases(rows[group.members[0]].run, {*common, "seed"}),
            "last_step": group.last_step,
            "final_loss": asdict(group.loss) if group.loss else None,
            "pairs": group.pairs,
            "paired_gap": asdict(group.paired_gap) if group.paired_gap else None,
        }
        for group in summary.groups
    ]
    report = {
        "last": summary.last,
        "common_settings": common,
        "runs": runs,
        "groups": groups,
        "warnings": list(warnings),
    }
    return json.dumps(_strict(report), indent=2, allow_nan=False) + "\n"
