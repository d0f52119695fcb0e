"""The driver's logic, on made-up samples and stand-ins for the programs."""

import json
import tempfile
import unittest
from pathlib import Path

from bench import report
from bench.__main__ import parse, schedule
from bench.children import BenchError
from bench.processor import Bf16Unit
from bench.runner import Programs, Runner, counters, steady_rate
from bench.samples import Samples, Spread
from bench.targets import GROUPS, Result
from bench.workloads import WORKLOADS, Run


def results(group: str, samples: Samples) -> list[Result]:
    return list(GROUPS[group].results(samples))


def steps(*rates: float) -> list[dict[str, object]]:
    return [{"loss": 5.0, "tokens_per_s": rate} for rate in rates]


class Arithmetic(unittest.TestCase):
    def test_flops_count_each_product_and_the_unmasked_half_of_attention(self) -> None:
        # The multiply-adds of a sequence of `tiny`: q, k, v, o, gate, up and down, then attention.
        linear = 128 * (128 * 128 + 2 * 128 * 64 + 128 * 128 + 3 * 128 * 384)
        attention = sum(2 * 128 * keys for keys in range(1, 129))
        forward = 2 * (4 * (linear + attention) + 128 * 128 * 256)
        self.assertEqual(WORKLOADS["tiny"].flops_per_token() * 128, 3 * forward)

    def test_the_ceiling_grows_with_the_ranks(self) -> None:
        samples = Samples()
        for name, tokens in {"tiny": 26400, "small": 6700, "wide": 455}.items():
            samples.flops_per_core[name] = [70e9]
            self.assertAlmostEqual(samples.ceiling(Run(name))[0] / tokens, 1, delta=0.005)
            one = samples.ceiling(Run(name, side="one_rank"))
            self.assertEqual(2 * one[0], samples.ceiling(Run(name))[0])

    def test_narrow_runs_have_the_ceiling_of_the_bf16_product(self) -> None:
        samples = Samples(flops_per_core={"135m": [1e9]}, bf16_flops_per_core={"135m": [3e9]})
        # The model has 134,515,008 parameters, of which 35,136 are in norms.
        per_token = 6 * (134_515_008 - 35_136 + 30 * 576 * 257)
        for precision, flops in (("fp32", 1e9), ("bf16", 3e9), ("fp8", 3e9)):
            self.assertEqual(samples.ceiling(Run("135m", precision)), [2 * flops / per_token])

    def test_a_run_counts_by_its_median_after_warming_up(self) -> None:
        self.assertEqual(steady_rate("run", steps(1, 2, 50, 900, 60)), 60)

    def test_a_run_that_did_not_train_is_refused(self) -> None:
        for fault in ({"loss": None}, {"loss": float("nan")}, {"loss": 5.0, "skipped": True}):
            with self.assertRaisesRegex(BenchError, "step 4 was not finite"):
                steady_rate("run", [*steps(1, 2, 3), fault])
        with self.assertRaisesRegex(BenchError, "ended after 2 steps"):
            steady_rate("run", steps(1, 2))


class Targets(unittest.TestCase):
    def test_ratios_pair_the_repeats_with_the_peer_whose_median_is_higher(self) -> None:
        for slow, fast in (("eager", "compiled"), ("compiled", "eager")):
            samples = Samples()
            samples.tokens_per_s[Run("tiny")] = [100, 400, 300]
            samples.tokens_per_s[Run("tiny", side=slow)] = [900, 90, 80]
            samples.tokens_per_s[Run("tiny", side=fast)] = [100, 100, 200]
            result = results("tiny", samples)[0]
            self.assertEqual((result.spread, result.met), (Spread(1.5, 1, 4), False))

    def test_without_the_peer_its_targets_are_neither_met_nor_missed(self) -> None:
        samples = Samples()
        samples.tokens_per_s[Run("small")] = [100]
        samples.tokens_per_s[Run("small", "fp8")] = [80]
        self.assertEqual([result.met for result in results("fp8", samples)], [None, None])
        met = [result.met for result in results("small", samples)]
        self.assertEqual(met, [None, None, None, None, False])

    def test_the_narrow_targets_follow_the_processor(self) -> None:
        for unit, bounds in {
            Bf16Unit.AMX: [1.5, 1.5, None, None],
            Bf16Unit.DOT_PRODUCTS: [2.2, 2.2, None, None],
            Bf16Unit.EMULATED: [None, None, None, 0.95],
        }.items():
            found = results("135m", Samples(bf16_unit=unit))
            self.assertEqual([result.at_least for result in found[1:]], bounds)

    def test_the_fastest_peer_may_have_either_precision(self) -> None:
        for fp32, expected in ((100, 3), (300, 2)):
            samples = Samples()
            samples.tokens_per_s[Run("wide", "fp8")] = [600]
            samples.tokens_per_s[Run("wide", "bf16", "eager")] = [200]
            samples.tokens_per_s[Run("wide", "fp32", "compiled")] = [fp32]
            found = {result.name: result.spread for result in results("wide", samples)}
            self.assertEqual(found["wide: FP8 over PyTorch's BF16"], Spread(3, 3, 3))
            self.assertEqual(found["wide: FP8 over PyTorch's fastest"].median, expected)

    def test_fp8_recipes_are_held_against_fp32_and_fp4_against_fp8(self) -> None:
        samples = Samples()
        for precision, rate in {"fp32": 100, "fp8": 200, "mxfp8": 90, "mxfp4": 120}.items():
            samples.tokens_per_s[Run("tiny", precision)] = [rate]
        found = [*results("recipes", samples), *results("fp4", samples)]
        self.assertEqual(
            [(result.name, result.spread.median, result.met) for result in found if result.spread],
            [("tiny: mxfp8 over FP32", 0.9, False), ("tiny: mxfp4 over FP8", 0.6, True)],
        )

    def test_with_a_bf16_unit_a_recipe_must_gain(self) -> None:
        samples = Samples()
        samples.tokens_per_s.update({Run("tiny"): [100], Run("tiny", "rowwise"): [97]})
        for unit, met in ((Bf16Unit.EMULATED, True), (Bf16Unit.DOT_PRODUCTS, False)):
            samples.bf16_unit = unit
            found = [result.met for result in results("recipes", samples) if result.spread]
            self.assertEqual(found, [met])

    def test_memory_is_an_upper_bound(self) -> None:
        samples = Samples()
        for mib, met in ((1200, True), (1201, False)):
            samples.mib[Run("wide")] = [mib]
            self.assertEqual(results("memory", samples)[0].met, met)

    def test_a_cost_per_unit_that_grows_is_missed_even_below_its_bound(self) -> None:
        samples = Samples()
        for units, time in ((100, 1e-6), (1000, 2e-6), (10000, 4e-6)):
            samples.micro[f"runtime/ranks:1/units:{units}"] = [time]
        met = [result.met for result in results("overhead", samples)]
        self.assertEqual(met[:4], [True, True, True, False])

    def test_a_run_that_groups_share_is_scheduled_once(self) -> None:
        groups = [GROUPS[name] for name in ("wide", "memory", "mpi")]

        def names(with_peer: bool, unit: Bf16Unit) -> list[str]:
            return [str(run).removeprefix("wide ") for run in schedule(groups, with_peer, unit)]

        ours = ["bf16 threads", "fp32 threads", "fp8 threads", "fp32 mpi"]
        self.assertEqual(names(False, Bf16Unit.AMX), ours)
        theirs = ["bf16 eager", "fp32 eager", "bf16 compiled", "fp32 compiled"]
        self.assertEqual(names(True, Bf16Unit.AMX), ours + theirs)
        self.assertEqual(names(True, Bf16Unit.NONE), [*ours, "fp32 eager", "fp32 compiled"])

    def test_the_tables_show_values_ranges_shares_and_verdicts(self) -> None:
        samples = Samples()
        samples.flops_per_core["wide"] = [70e9] * 3
        samples.tokens_per_s[Run("wide")] = [220, 200, 300]
        samples.mib[Run("wide")] = [1300, 1250, 1400]
        found = results("wide", samples) + results("memory", samples)
        built = report.build({"hardware": "abacus"}, [Run("wide")], samples, found)
        text = report.as_text(json.loads(json.dumps(built)))
        self.assertIn("hardware: abacus", text)
        self.assertRegex(text, r"wide fp32 threads +220 +200 to 300 +455 +48% +1,300\n")
        self.assertRegex(text, r"wide: FP32 over PyTorch's FP32 +- +- +>= 2.2 +no peer\n")
        self.assertRegex(text, r"wide: peak MiB +1,300 +1,250 to 1,400 +<= 1,200 +MISSED\n")


class Flags(unittest.TestCase):
    def test_bad_flags_are_named(self) -> None:
        for flag, message in {
            "--only=tiny,huge": "'huge', which is none of tiny, small",
            "--only=": "'', which is none of",
            "--repeats=0": "--repeats must be at least 1",
            "--repeats=many": "invalid int value",
            "--steps=2": "--steps must be more than the 2",
            "--data=": "is not a file",
            "--data=missing.txt": "missing.txt is not a file",
            "--no": "unrecognized arguments",
        }.items():
            with self.subTest(flag), self.assertRaisesRegex(BenchError, message):
                parse([flag])


class Children(unittest.TestCase):
    def runner(self, script: str, data: Path | None = None, avx2: bool = False) -> Runner:
        """One whose programs are all `script`."""
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "program")
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return Runner(Programs(path, path, path, path, path), data, None, avx2)

    def failure(self, runner: Runner, run: Run) -> str:
        with self.assertRaises(BenchError) as caught, runner:
            runner.train(run)
        return str(caught.exception)

    def test_a_failing_trainer_is_reported_with_its_output(self) -> None:
        message = self.failure(self.runner("echo out of luck >&2; exit 3"), Run("tiny"))
        self.assertEqual(message, "tiny fp32 threads exited with code 3\n  out of luck")
        self.assertIn("ended by signal 9", self.failure(self.runner("kill -9 $$"), Run("tiny")))

    def test_a_failing_peer_is_reported_with_its_output(self) -> None:
        runner = self.runner('[ "$2" = --prefix ] && exit; echo no torch >&2; exit 4')
        message = self.failure(runner, Run("wide", side="eager"))
        self.assertEqual(message, "wide fp32 eager exited with code 4\n  no torch")
        self.assertIn("--no_peer", self.failure(self.runner("exit 1"), Run("wide", side="eager")))

    def test_a_path_stays_one_argument(self) -> None:
        script = 'for word; do case $word in --data=*) echo "<$word>"; esac; done; exit 1'
        runner = self.runner(script, data=Path("a $b; 'c'"))
        self.assertIn("<--data=a $b; 'c'>", self.failure(runner, Run("tiny")))

    def test_avx2_holds_both_sides(self) -> None:
        script = '[ "$2" = --prefix ] && exit; echo $SHARD8_MAX_CPU_ISA $ATEN_CPU_CAPABILITY >&2'
        for side in ("threads", "compiled"):
            runner = self.runner(f"{script}; exit 1", avx2=True)
            self.assertIn("avx2 avx2", self.failure(runner, Run("tiny", side=side)))

    def test_a_failed_microbenchmark_is_an_error(self) -> None:
        entry = {"name": "cast/x/real_time", "error_occurred": True, "error_message": "no memory"}
        with self.assertRaisesRegex(BenchError, "cast/x failed: no memory"):
            counters({"benchmarks": [entry]})


if __name__ == "__main__":
    unittest.main()
