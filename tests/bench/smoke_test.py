"""Runs the real programs, without the peer. No result is held against its target."""

import json
import os
import subprocess
import unittest
from pathlib import Path
from typing import Any

from bench.processor import Bf16Unit, bf16_unit
from bench.runner import Programs, Runner, counters
from bench.samples import Samples
from bench.targets import GROUPS
from bench.workloads import Run


def output_of(*command: str) -> Any:
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def once(pattern: str) -> dict[str, float]:
    flags = [f"--benchmark_filter={pattern}", "--benchmark_dry_run", "--benchmark_format=json"]
    return counters(output_of("tools/bench/micro", *flags))


class Smoke(unittest.TestCase):
    def test_the_report_has_our_side_and_leaves_the_ratio_open(self) -> None:
        flags = ["--only=tiny", "--no_peer", "--repeats=2", "--steps=3", "--json"]
        report = output_of("tools/bench/bench", *flags)
        self.assertEqual(set(report["setting"]), {"hardware", "shard8", "data", "repeats"})
        self.assertRegex(report["setting"]["shard8"], r"CPU .*1 thread")
        self.assertEqual([run["precision"] for run in report["runs"]], ["bf16", "fp32", "fp8"])
        for run in report["runs"]:
            self.assertEqual(len(run["share"]["values"]), 2)
            # At least the weights, gradients and two moments of 0.85M parameters.
            self.assertTrue(13 < run["peak_mib"]["median"] < 1024, run)
        target = report["targets"][0]
        self.assertEqual((target["at_least"], target["met"]), (1.7, None))

    def test_our_other_ways_to_train_run(self) -> None:
        programs = Programs.in_runfiles(Path(os.environ["RUNFILES_DIR"]))
        with Runner(programs, data=None, steps=3, avx2=True) as runner:
            for run in (
                Run("tiny", "fp8", "mpi"),
                Run("tiny", "bf16", "one_rank"),
                Run("tiny", "mxfp8"),
            ):
                rate, mib = runner.train(run)
                self.assertGreater(rate, 0)
                self.assertEqual(mib is None, run.side == "mpi")

    def test_the_microbenchmarks_give_all_that_their_targets_read(self) -> None:
        for group in (group for group in GROUPS.values() if group.micro):
            samples = Samples()
            samples.micro.update({name: [x] for name, x in once(f"^{group.micro}/").items()})
            for result in group.results(samples):
                self.assertIsNotNone(result.spread, result.name)

    def test_three_products_run_in_three_types_and_by_onednn(self) -> None:
        ways = 5 if bf16_unit() in (Bf16Unit.AMX, Bf16Unit.DOT_PRODUCTS) else 4
        self.assertEqual(len(once("^product/tiny/key/")), 3 * ways)


if __name__ == "__main__":
    unittest.main()
