"""--tensorboard, read back with TensorBoard's own reader."""

import math
import os
import resource
import unittest

from harness import Case, amend, stats, write_lines
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer


class Events(Case):
    def read(self):
        return EventMultiplexer().AddRunsFromDirectory(str(self.folder / "tb")).Reload()

    def write(self, *args):
        self.compare("--no_html", "--tensorboard=tb", *args)
        return self.read()

    def points(self, events, run, tag):
        return [(event.step, event.value) for event in events.Scalars(run, tag)]

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def test_metrics_and_gaps_are_at_their_steps_and_times(self):
        amend(self.write_run("a", [4, 2]), {2: {"val_loss": 2}})
        first = {"grad_norm": None, "lr": 0.5, "tokens": 8, "time": 1000.5}
        second = {"grad_norm": 3, "lr": 0.25, "tokens": 16, "time": 1002, "val_loss": 2.5}
        amend(self.write_run("b", [5, 3], lr=1), {1: first, 2: second})
        events = self.write("a", "b", "--last=1")
        for tag, points in {
            "loss/train": [(1, 5), (2, 3)],
            "loss/validation": [(2, 2.5)],
            "gap/train": [(1, 0.25), (2, 0.5)],
            "gap/validation": [(2, 0.25)],
            "optimizer/lr": [(1, 0.5), (2, 0.25)],
            "progress/tokens": [(1, 8), (2, 16)],
        }.items():
            self.assertEqual(self.points(events, "b", tag), points, tag)
        self.assertTrue(math.isnan(events.Scalars("b", "optimizer/grad_norm")[0].value))
        self.assertEqual([e.wall_time for e in events.Scalars("b", "gap/train")], [1000.5, 1002])
        self.assertCountEqual(
            events.Runs()["a"]["scalars"],
            ["loss/train", "loss/validation", "optimizer/skipped", "progress/tokens_per_s"],
        )

    def test_groups_add_the_paired_gap(self):
        for name, loss in (("a0", 1), ("a1", 2), ("b1", 3)):
            self.write_run(name, [loss], seed=int(name[1]), lr=name[0])
        events = self.write(".")
        self.assertEqual(self.points(events, "b1", "gap/train"), [(1, 2)])
        self.assertEqual(self.points(events, "b1", "paired_gap/train"), [(1, 0.5)])

    def test_statistics_are_those_of_the_worst_tensors_and_the_worst_of_each_step(self):
        lines = [stats(1, "bad", snr_db=3), stats(1, "fair", snr_db=30)]
        lines += [stats(2, "bad", snr_db=None), stats(2, "fair", snr_db=20)]
        write_lines(self.write_run("a", [1, 1]) / "fp8.jsonl", lines)
        events = self.write("a", "--worst=1")
        self.assertEqual(self.points(events, "a", "worst/snr_db"), [(1, 3), (2, 20)])
        self.assertEqual(self.points(events, "a", "snr_db/bad"), [(1, 3)])
        self.assertNotIn("snr_db/fair", events.Runs()["a"]["scalars"])

    def test_each_run_has_one_folder_whatever_its_name(self):
        names = ["x/run", "y/run", "x%2Frun"]
        for name in names:
            self.write_run(name, [1])
        self.assertCountEqual(self.write(*names).Runs(), ["x%2Frun", "y%2Frun", "x%252Frun"])

    def test_a_folder_may_gain_runs_but_none_is_written_twice(self):
        for name in "abc":
            self.write_run(name, [1])
        self.write("a")
        self.assertCountEqual(self.write("b").Runs(), ["a", "b"])
        before = self.files()
        self.assert_refused("tb/a already exists", "c", "a", "--tensorboard=tb")
        self.assert_refused(r"\./a already exists", "a", "--tensorboard=.")
        self.assert_refused("run.json is not a folder", "a", "--tensorboard=a/run.json")
        self.assertEqual(self.files(), before)

    def test_a_failed_write_leaves_no_run(self):
        self.write_run("a", [1])
        self.write_run("b", [1] * 5000)

        def limit_file_size():
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

        args = "a", "b", "--no_html", "--tensorboard=tb"
        self.assert_refused("cannot write events in tb", *args, preexec_fn=limit_file_size)
        self.assertEqual(os.listdir(self.folder / "tb"), [])


if __name__ == "__main__":
    unittest.main()
