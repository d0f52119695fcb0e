"""The summary as strict JSON, in which a figure that is missing or not finite is null."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict

from . import settings
from .summary import Summary


def _strict(value: object) -> object:
    if isinstance(value, dict):
        return {key: _strict(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_strict(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def render(summary: Summary, warnings: Sequence[str]) -> str:
    rows = summary.rows
    common = settings.common([row.run.settings for row in rows])
    own = [{k: v for k, v in row.run.settings.items() if k not in common} for row in rows]
    runs = [
        {
            "name": row.run.name,
            "settings": own[index],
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
