"""The planner's answer to whether a run fits."""

import json
import subprocess
import unittest

GIB = 1 << 30
NARROW = ["--optimizer_state=8bit", "--master_dtype=bf16"]


class Verdicts(unittest.TestCase):
    def text(self, *flags, code=0):
        sizes = ["--ranks=1", "--seq_len=1024", "--microbatch_size=8", "--global_batch=8"]
        command = ["tools/plan/plan", "--model=examples/7b.json", *sizes, *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(done.returncode, code, done.stderr)
        return done.stdout + done.stderr

    def plan(self, *flags):
        return json.loads(self.text("--json", *flags))

    def test_7b_fits_one_gpu_with_narrow_state_or_with_offload(self):
        for flags, most, host in (
            (NARROW, 72, 0),
            (["--offload=optimizer", "--checkpoint_every=9"], 54, 12),
        ):
            plan = self.plan("--recompute", "--device_memory=80GiB", *flags)
            self.assertLessEqual(plan["memory_bytes"]["total"], most * GIB)
            self.assertAlmostEqual(plan["host_memory_bytes"]["total"] / plan["parameters"], host, 3)
            self.assertEqual((plan["fits"], plan["alternatives"]), (True, []))

    def test_the_verdict_turns_where_the_allowance_no_longer_fits(self):
        for ranks, allowance in ((1, 2 * GIB), (8, 2.5 * GIB)):
            plan = self.plan("--device=cuda", f"--ranks={ranks}")
            self.assertNotIn("fits", plan)
            mebibytes = (plan["memory_bytes"]["total"] + allowance) / 2**20
            for size, fits in ((mebibytes, True), (mebibytes - 0.001, False)):
                self.assertEqual(
                    self.plan(f"--ranks={ranks}", f"--device_memory={size}MiB")["fits"], fits
                )

    def test_each_alternative_fits_and_needs_all_of_its_flags(self):
        for given in (
            ["--device_memory=80GiB"],
            ["--device_memory=24GiB"],
            ["--device_memory=40GiB", "--ranks=8", "--replicas=2", "--reduce=once_per_step"],
            ["--device_memory=60GiB", "--ranks=2", "--pipeline_ranks=2", "--optimizer=muon"],
            ["--device_memory=100GiB", "--device=cpu", "--threads=4"],
        ):
            plan = self.plan(*given)
            self.assertFalse(plan["fits"])
            self.assertTrue(plan["alternatives"], given)
            for alternative in plan["alternatives"]:
                flags = alternative["flags"]
                changed = self.plan(*given, *flags)
                self.assertTrue(changed["fits"])
                self.assertEqual(changed["needed_bytes"], alternative["needed_bytes"])
                for spared in set(flags) - {"--schedule="}:
                    self.assertFalse(self.plan(*given, *(set(flags) - {spared}))["fits"], spared)

    def test_narrow_state_comes_before_offload_and_more_gpus(self):
        flags = ["--recompute", "--device_memory=80GiB"]
        offered = [alternative["flags"] for alternative in self.plan(*flags)["alternatives"]]
        self.assertEqual(offered, [NARROW, ["--offload=optimizer"], ["--ranks=2"]])
        self.assertRegex(
            self.text(*flags), r"does not fit: a rank needs 12\d.\d\d GiB of 80.00 GiB"
        )
        self.assertIn("No combination", self.text("--device_memory=2GiB"))

    def test_7b_with_lora_fits_in_22_gib_and_saves_only_its_adapters(self):
        flags = ["--lora_rank=16", "--precision=bf16", "--master_dtype=bf16", "--recompute"]
        flags += ["--microbatch_size=2", "--device=cuda", "--export", "--checkpoint_every=9"]
        plan = self.plan(*flags)
        self.assertLessEqual(plan["memory_bytes"]["total"], 22 * GIB)
        adapters = 28 * 16 * (2 * (3584 + 3584) + 2 * (3584 + 512) + 3 * (3584 + 18944))
        self.assertEqual(plan["host_memory_bytes"]["checkpoint_copy"], adapters * (2 + 4 + 4))

    def test_offload_saves_a_cpu_nothing(self):
        plan = self.plan(
            "--recompute", "--device=cpu", "--offload=optimizer", "--device_memory=80GiB"
        )
        self.assertLess(plan["memory_bytes"]["total"], 54 * GIB)
        self.assertFalse(plan["fits"])
        # Nor do more threads as ranks.
        self.assertNotIn("--ranks", str(plan["alternatives"]))

    def test_it_shrinks_or_leaves_a_pipeline_that_is_too_large_and_warns_of_idle_ranks(self):
        piped = self.plan("--ranks=8", "--pipeline_ranks=2", "--device_memory=16GiB")
        keeping, leaving = (alternative["flags"] for alternative in piped["alternatives"][:2])
        self.assertIn("--reduce=every_microbatch", keeping)
        self.assertNotIn("--pipeline_ranks=1", keeping)
        self.assertIn("--pipeline_ranks=1", leaving)
        more = self.plan("--recompute", "--device_memory=80GiB")["alternatives"][-1]
        self.assertIn("1 of the 2 ranks will idle", more["note"])

    def test_a_size_needs_a_unit(self):
        for size, count in (("80gib", 80 * GIB), (" 0.5 TiB ", 512 * GIB), ("80GB", 80 * 10**9)):
            self.assertEqual(self.plan(f"--device_memory={size}")["device_memory_bytes"], count)
        for size in ("", "80", "80G", "GiB", "-1GiB", "0GiB", "nanGiB", "1e30GiB", "1,5GiB"):
            self.assertIn("as in 80GiB", self.text(f"--device_memory={size}", code=1))


if __name__ == "__main__":
    unittest.main()
