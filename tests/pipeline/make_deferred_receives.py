"""Remakes tests/pipeline/deferred_receives.csv, a schedule as PyTorch writes it.

    tools/env --name=pytorch python tests/pipeline/make_deferred_receives.py

With `defer_pp_recv`, its sends and receives deadlock as written unless sends are buffered.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch.distributed.pipelining.schedules import ScheduleInterleaved1F1B

RANKS = 3
STAGES = 6
MICROBATCHES = 6


def main() -> None:
    # Planning reads only a stage's place in the pipeline, so it needs no model or process group.
    stages: list[Any] = [
        SimpleNamespace(stage_index=index, num_stages=STAGES, group_rank=0, group_size=RANKS)
        for index in range(0, STAGES, RANKS)
    ]
    schedule = ScheduleInterleaved1F1B(stages, MICROBATCHES, defer_pp_recv=True)
    schedule._dump_csv(str(Path(__file__).with_name("deferred_receives.csv")), "compute_comms")


if __name__ == "__main__":
    main()
