"""The training binary and a user's program under mpirun, on one host."""

import json
import signal
import time
import unittest
from pathlib import Path

from jobs import ENDLESS, FIXTURES, MPIRUN, SMALL, TIMEOUT, TRAIN, Case

JOB = str(Path("tests/launch/mpi_job").absolute())
BENCH = str(Path("tools/bench/collectives").absolute())


class Results(Case):
    def test_processes_give_the_bits_of_threads(self):
        flags = [*SMALL, "--steps=4", "--reproducible"]
        self.succeed(TRAIN, *flags, "--out=threads")
        self.assertEqual(len(self.curve("threads")), 4)
        for ranks in "1234":
            output = self.succeed(MPIRUN, "-np", ranks, TRAIN, *flags, f"--out={ranks}")
            self.assertEqual(output.count(f"Ranks: {ranks}, started by mpirun"), 1)
            self.assertEqual(self.curve(ranks), self.curve("threads"))

    def test_replicas_checking_and_tracing(self):
        flags = [*SMALL, "--steps=3", "--replicas=2", "--threads=1"]
        self.succeed(TRAIN, *flags, "--ranks=4", "--out=threads")
        self.succeed(MPIRUN, "-np", "4", TRAIN, *flags, "--check_collectives", "--trace")
        (run,) = (self.folder / "runs").iterdir()
        # Sums over two ranks have one order. Only the norm is summed over four.
        self.assertEqual(self.curve(run)[0][0], self.curve("threads")[0][0])
        for ours, theirs in zip(self.curve(run), self.curve("threads"), strict=True):
            self.assertAlmostEqual(ours[1] / theirs[1], 1, places=5)
        trace = json.loads((run / "trace.json").read_text())
        summed = {event["pid"] for event in trace if event["name"] == "sum replicas layers.0"}
        self.assertEqual(len(summed), 4)

    def test_a_pipeline_of_processes_matches_one_rank(self):
        flags = [*SMALL, "--steps=3", "--precision=fp32", f"--model={FIXTURES / 'tied'}"]
        self.succeed(TRAIN, *flags, "--ranks=1", "--out=plain")
        piped = ["--pipeline_ranks=2", "--schedule=zero_bubble", "--check_collectives", "--trace"]
        self.succeed(MPIRUN, "-np", "4", TRAIN, *flags, *piped, "--out=piped")
        for ours, theirs in zip(self.curve("piped"), self.curve("plain"), strict=True):
            for value, expected in zip(ours, theirs, strict=True):
                self.assertAlmostEqual(value / expected, 1, delta=1e-5)
        trace = json.loads((self.folder / "piped/trace.json").read_text())
        names = {event["name"] for event in trace}
        self.assertLessEqual({"weight gradients layers.0", "send stage 0's output"}, names)

    def test_counts_above_2_to_the_31(self):
        self.succeed(MPIRUN, "-np", "2", JOB, "huge")

    def test_an_id_is_shared_through_mpi(self):
        self.succeed(MPIRUN, "-np", "3", JOB, "share")

    def test_the_benchmark_reports_every_case(self):
        flags = ["--max_shard_kib=4", "--rounds=1"]
        output = self.succeed(BENCH, *flags, OMPI_MCA_pml="ob1", OMPI_MCA_btl="self,sm", HOME=".")
        for kind in ("threads", "MPI processes"):
            self.assertRegex(output, rf"2 {kind}.*\n.*\n.*\n +4 KiB( +[0-9.]+){{6}}\n")


class Disagreement(Case):
    def launch(self, *flags):
        first = [TRAIN, *ENDLESS, "--timeout=60s"]
        return self.start(MPIRUN, "-np", "2", *first, ":", "-np", "1", *first, *flags)

    def test_options(self):
        job = self.launch("--lr=0.5", "--seed=1")
        self.assert_fails(job, "disagree on --seed: rank 0 has 0, but rank 2 has 1")
        self.assertFalse((self.folder / "runs").exists())

    def test_model(self):
        job = self.launch(f"--model={FIXTURES / 'tied'}")
        self.assert_fails(job, "disagree on the model's")

    def test_data(self):
        (self.folder / "other.txt").write_bytes((FIXTURES / "text.txt").read_bytes()[:99])
        job = self.launch("--data=other.txt")
        self.assert_fails(job, "the number of tokens in --data: rank 0 .* rank 2 has 99")

    def test_a_file_that_one_rank_lacks(self):
        self.assert_fails(self.launch("--data=absent.txt"), "absent.txt")

    def test_ranks_in_step_reach_the_optimizer(self):
        self.assertIn("reached the optimizer", self.succeed(MPIRUN, "-np", "2", JOB, "none"))

    def test_different_collectives(self):
        first = 'rank 0 issued all-gather of 64 fp32 for "plain", but rank 1 issued '
        for arguments, pattern in {
            ("unit",): first + 'all-gather of 64 fp32 for "alike"',
            ("size",): r'all-gather of \d+ fp32 for "(plain|longer)"',
            ("kind",): r"rank \d(,| waited)",
            ("size", "check"): first + 'all-gather of 320 fp32 for "longer"',
            ("kind", "check"): first + r"all-reduce \(sum\) of 1 fp32",
            ("transfer",): '"B": the peer sent another size, type or label',
        }.items():
            with self.subTest(arguments):
                job = self.start(MPIRUN, "-np", "2", JOB, *arguments)
                self.assert_fails(job, pattern)
                self.assertNotIn("reached the optimizer", job.output())


class Failures(Case):
    def train(self, *launcher):
        job = self.start(*launcher, TRAIN, *ENDLESS, "--out=out")
        self.await_training(job)
        return job

    def break_metrics(self):
        (self.folder / "link").symlink_to("/dev/full")
        (self.folder / "link").replace(self.folder / "out/metrics.jsonl")

    def test_a_killed_rank(self):
        job = self.train(MPIRUN, "-np", "3")
        job.signal_rank(1, signal.SIGKILL)
        self.assert_fails(job)

    def test_a_stopped_rank(self):
        job = self.train(MPIRUN, "-np", "3")
        job.signal_rank(1, signal.SIGSTOP)
        self.assert_fails(job, rf"rank [02] waited {TIMEOUT}s in (all-|reduce-scatter)")
        for rank in (0, 2):
            (stuck,) = [each for each in self.ring(rank)["collectives"] if each["state"] == "stuck"]
            self.assertIn(
                f'Rank {rank} was stuck in operation {stuck["sequence"]} of group "world", '
                f'{stuck["operation"]} of {stuck["count"]} {stuck["dtype"]} for "{stuck["unit"]}"',
                job.output(),
            )

    def test_a_whole_job_goes_on_after_a_suspension(self):
        job = self.train(MPIRUN, "-np", "3")
        for rank in range(3):
            job.signal_rank(rank, signal.SIGSTOP)
            time.sleep(0.2)  # Until the others wait for it.
        time.sleep(TIMEOUT)
        for rank in reversed(range(3)):
            job.signal_rank(rank, signal.SIGCONT)
            time.sleep(0.2)
        job.signal_rank(0, signal.SIGHUP)
        self.assertEqual(job.finish(60), 75, job.output())

    def test_an_error_in_one_process(self):
        job = self.train(MPIRUN, "-np", "3")
        self.break_metrics()
        self.assert_fails(job, "train: cannot write out/metrics.jsonl")
        for rank in (1, 2):
            self.assertRegex(self.ring(rank)["error"], "rank 0 failed: cannot write")

    def test_an_error_in_one_thread(self):
        job = self.train()
        self.break_metrics()
        self.assert_fails(job, "train: cannot write out/metrics.jsonl")
        self.assertEqual(job.process.returncode, 1)

    def test_a_rank_that_never_starts_mpi(self):
        job = self.start(MPIRUN, "-np", "1", TRAIN, *ENDLESS, ":", "-np", "1", "sleep", "100")
        self.assert_fails(job, "for the job's other processes to start MPI")

    def test_launchers_that_cannot_be_served(self):
        job = self.start(TRAIN, *ENDLESS, TORCHELASTIC_RUN_ID="x", RANK="0", WORLD_SIZE="2")
        self.assert_fails(job, "torchrun started 2 processes without MPI")
        job = self.start(TRAIN, *ENDLESS, PMI_RANK="0", PMI_SIZE="2")
        self.assert_fails(job, "cannot join")
        self.assertFalse((self.folder / "runs").exists())


if __name__ == "__main__":
    unittest.main()
