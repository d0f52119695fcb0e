"""Runs that were resumed."""

import unittest

from harness import Case, capped, column

FP8 = {"precision": "fp8", "fp8": capped()}
BF16 = {"precision": "bf16"}


def at(first_step, settings=None, **more):
    return {"first_step": first_step, "resume": True, **(settings or {}), **more}


def first_steps(entry):
    return [phase["first_step"] for phase in entry["phases"]]


class Changed(Case):
    def test_fp8_resumed_in_bf16_is_not_taken_for_bf16(self):
        self.write_phases("bf16", 60, BF16)
        self.write_phases("mixed", 60, FP8 | {"steps": 50}, at(51, BF16))
        table = self.table("bf16", "mixed")
        self.assertRegex(table[0], "^run recipe steps ")
        self.assertRegex(table[1], "^bf16 bf16 60 ")
        self.assertRegex(table[2], "^mixed delayed, bf16 from step 51 60 ")
        report = self.report("bf16", "mixed")
        self.assertEqual(column(report, "group"), [0, 1])
        self.assertEqual(column(report, "paired_with"), [None, None])
        self.assertEqual(column(report, "settings"), [BF16, BF16])
        self.assertNotIn("precision", report["common_settings"])
        for entry in (report["runs"][1], report["groups"][1]):
            self.assertEqual(first_steps(entry), [1, 51])
            self.assertEqual([p["settings"]["precision"] for p in entry["phases"]], ["fp8", "bf16"])
        self.assertRegex(report["warnings"][0], "^mixed was resumed with other .* step 51")

    def test_a_change_of_any_setting_shows_and_splits(self):
        cosine = {"lr_schedule": "cosine"}
        for index, (before, after, label) in enumerate(
            (
                ({"lr": 0.5}, {"lr": 0.25}, "0.5, 0.25"),
                ({"seed": 7}, {"seed": 0}, "7, 0"),
                ({"data": {"hash": "x"}}, {"data": {"hash": "y"}}, "x, y"),
                ({}, {"val_data": {"hash": "y"}}, "-, y"),
                (FP8 | {"fp8": capped(margin=2)}, FP8, "2, 0"),
                (cosine | {"steps": 2}, cosine, "2, 4"),
            )
        ):
            with self.subTest(label):
                names = f"plain{index}", f"mixed{index}"
                self.write_phases(names[0], 4, after)
                self.write_phases(names[1], 4, before, at(3, after))
                self.assertRegex(self.table(*names)[2], f"^{names[1]} {label} from step 3 4 ")
                for order in (names, names[::-1]):
                    report = self.report(*order)
                    self.assertEqual(column(report, "group"), [0, 1])
                    self.assertEqual(column(report, "paired_with"), [None, None])

    def test_earlier_data_counts_in_the_warning(self):
        self.write_phases("a", 2, {})
        self.write_phases("b", 2, {"data": {"hash": "x"}}, at(2))
        warning = self.report("a", "b")["warnings"][0]
        self.assertIn("(crc32c:0 in a; x, crc32c:0 from step 2 in b)", warning)

    def test_runs_with_the_same_phases_are_grouped_and_paired(self):
        self.write_phases("a", 4, FP8, at(3, BF16))
        self.write_phases("seed", 4, FP8 | {"seed": 1, "steps": 2}, at(3, BF16, seed=1))
        self.write_phases("later", 4, FP8, at(4, BF16))
        self.write_phases("fp32", 4, FP8, at(3))
        self.write_phases("reseeded", 4, FP8, at(3, BF16, seed=1))
        names = ["a", "seed", "later", "fp32", "reseeded"]
        report = self.report(*names)
        self.assertEqual(column(report, "group"), [0, 0, 1, 2, 3])
        self.assertEqual(column(report, "paired_with"), [None, None, None, "a", None])
        text = "\n".join(self.table(*names, title="Groups"))
        self.assertRegex(text, r"\ndelayed, bf16 from step 3 \(a\) 2 1.0000 ")

    def test_a_checkpoint_from_elsewhere_has_an_unknown_past(self):
        self.write_phases("whole", 4, {})
        self.write_phases("copied", 4, at(3))
        report = self.report("whole", "copied")
        self.assertEqual(column(report, "group"), [0, 1])
        self.assertEqual(report["warnings"], ["copied has no record of its settings before step 3"])
        table = self.table("whole", "copied")
        self.assertRegex(table[0], "^run first step steps ")
        self.assertRegex(table[2], "^copied 3 4 ")

    def test_many_changes_are_counted(self):
        self.write_phases("a", 9, *(at(step, ranks=step) for step in range(1, 10)))
        self.assertRegex(self.table("a")[1], "^a 1, 2 from step 2, .* from step 4 and 5 more$")


class Unchanged(Case):
    def assert_pools(self, logged, *starts):
        self.write_run("plain", [1] * logged)
        self.write_phases("resumed", logged, *starts)
        report = self.report("plain", "resumed")
        self.assertEqual(column(report, "group"), [0, 0])
        self.assertEqual(column(report, "settings"), [{}, {}])
        self.assertEqual(column(report, "paired_with"), [None, "plain"])
        self.assertEqual(first_steps(report["runs"][1]), [1])
        self.assertEqual(report["warnings"], [])

    def test_more_steps_and_ignored_settings_make_no_phase(self):
        ignored = {"version": "2", "given": {"lr": "1"}, "export": True, "fp8_margin": ""}
        self.assert_pools(4, {"steps": 2, "resume": True}, at(3, ignored))

    def test_starts_that_logged_no_step_do_not_count(self):
        self.assert_pools(4, FP8, at(1), at(3, BF16), at(3), at(5, FP8, steps=9))

    def test_a_start_from_an_older_checkpoint_replaces_later_phases(self):
        self.assert_pools(6, {}, at(4, BF16), at(5, FP8), at(3))

    def test_thousands_of_starts_are_one_run(self):
        given = {"freeze": "x" * 4000}
        self.assert_pools(5000, *(at(step, given=given) for step in range(1, 5001)))

    def test_a_run_without_steps_has_its_latest_settings(self):
        self.write_phases("a", 0, FP8, at(1, BF16))
        self.assertEqual(self.report("a")["common_settings"]["precision"], "bf16")

    def test_a_resume_that_recorded_no_phases_is_pooled_with_a_warning(self):
        self.write_run("plain", [1, 1])
        self.write_run("old", [1, 1], resume=True)
        self.write_phases("continued", 2, at(1, version=None), at(2))
        report = self.report("plain", "old", "continued")
        self.assertEqual(column(report, "group"), [0, 0, 0])
        warned = [text.split(" ran with --resume ")[0] for text in report["warnings"]]
        self.assertEqual(warned, ["old", "continued"])


if __name__ == "__main__":
    unittest.main()
