"""The figures and the tables."""

import json
import unittest

from harness import Case, amend, column, recipe


class Figures(Case):
    def test_each_run_has_its_final_loss_gap_and_median_speed(self):
        self.write_run("b", [9, 3, 1])
        self.write_run("a", [7, 3, 2], precision="bf16")
        report = self.report("b", "--last=2", "a")
        self.assertEqual(column(report, "name"), ["b", "a"])
        self.assertEqual(column(report, "settings"), [{"precision": p} for p in ("fp32", "bf16")])
        self.assertEqual(column(report, "steps"), [3, 3])
        self.assertEqual(column(report, "final_loss"), [2, 2.5])
        self.assertEqual(column(report, "gap"), [0, 0.25])
        self.assertEqual(column(report, "tokens_per_s"), [400, 400])
        self.assertEqual(report["common_settings"]["model.hidden_size"], 128)
        self.assertEqual(report["warnings"], [])

    def test_tokens_and_seconds_are_those_of_the_last_step(self):
        amend(
            self.write_run("a", [1, 1]), {s: {"tokens": 8 * s, "elapsed_s": s / 4} for s in (1, 2)}
        )
        self.write_run("old", [1, 1])
        report = self.report("a", "old")
        self.assertEqual(column(report, "tokens"), [16, None])
        self.assertEqual(column(report, "elapsed_s"), [0.5, None])

    def test_the_worst_run_diverged_or_else_has_the_largest_paired_gap(self):
        for name, loss in (("a0", 1), ("a1", 4), ("b0", 1.5), ("b1", 5)):
            self.write_run(name, [loss], seed=int(name[1]), lr=name[0])
        self.assertEqual(self.report(".")["worst_run"], "b0")
        self.write_run("c0", [None], lr="c")
        self.assertEqual(self.report(".")["worst_run"], "c0")

    def test_the_final_loss_covers_fifty_steps_by_default(self):
        self.write_run("a", [1000, 51] + [1] * 49)
        self.assertEqual(column(self.report("a"), "final_loss"), [2])

    def test_runs_of_different_lengths_are_compared_over_the_same_steps(self):
        self.write_run("long", [8, 4, 2, 1])
        self.write_run("short", [8, 5], steps=4, seed=1)
        report = self.report("long", "short", "--last=1")
        self.assertEqual(column(report, "final_loss"), [1, 5])
        self.assertEqual(column(report, "gap"), [0, 0.25])
        self.assertEqual(report["groups"][0]["final_loss"]["mean"], 4.5)
        self.assertEqual(report["groups"][0]["last_step"], 2)
        self.assertRegex(report["warnings"][0], r"\(4 in long; 2 in short\).*the same steps")
        self.assertEqual(report["warnings"][1], "short is unfinished, at step 2 of 4")
        self.assertEqual(column(self.report("short", "long", "--last=1"), "gap"), [0, -0.2])

    def test_steps_are_matched_by_number(self):
        self.write_run("whole", [8, 4, 2, 1])
        metrics = self.write_run("tail", [0, 0, 3, 3]) / "metrics.jsonl"
        metrics.write_text("".join(metrics.read_text().splitlines(True)[2:]))
        self.assertEqual(column(self.report("whole", "tail"), "gap"), [0, 1])

    def test_groups_have_a_spread_and_gaps_paired_by_seed(self):
        for seed, loss in ((1, 1), (2, 2), (3, 3)):
            self.write_run(f"a{seed}", [loss], seed=seed)
        for seed, loss in ((2, 3), (1, 1.25), (7, 1.75)):
            self.write_run(f"b{seed}", [loss], recipe("current"), seed=seed)
        names = ["a1", "b2", "a2", "b1", "a3", "b7"]
        report = self.report(*names)
        self.assertEqual(column(report, "paired_gap"), [None, 0.5, None, 0.25, None, None])
        first, second = report["groups"]
        self.assertEqual(first["runs"], ["a1", "a2", "a3"])
        self.assertEqual(first["final_loss"], {"mean": 2, "min": 1, "max": 3, "stdev": 1})
        self.assertEqual(second["seeds"], [2, 1, 7])
        self.assertEqual(second["pairs"], 2)
        table = self.table(*names, title="Groups")
        self.assertEqual(table[table.index("current") + 1], "b2 2 1 3.0000 +200.00% +50.00% 100 0")
        self.assertIn("current 2.0000 1.2500 to 3.0000 0.9014 2 +37.50% +25.00% to +50.00%", table)
        self.assertIn("In every row: runs 3, steps 1.", table)

    def test_a_loss_that_is_not_finite_is_never_averaged_away(self):
        self.write_run("early", [None, 2, 2])
        self.write_run("late", [2, None, 2], seed=1)
        report = self.report("early", "late", "--last=2")
        self.assertEqual(column(report, "final_loss"), [2, None])
        self.assertEqual(column(report, "gap"), [0, None])
        self.assertEqual(column(report, "skipped"), [1, 1])
        self.assertEqual(set(report["groups"][0]["final_loss"].values()), {None})
        self.assertRegex(report["warnings"][0], "early .* not finite .* first in step 1")
        self.assertIn("late 1 3 non-finite non-finite 400 1", self.table("early", "late"))

    def test_zero_and_huge_losses_give_null_where_a_figure_is_undefined(self):
        self.write_run("zero", [0, 0])
        self.write_run("one", [1, 1], seed=1)
        self.write_run("huge", [1.7e308, 1.7e308], seed=2)
        report = self.report("zero", "one", "huge")
        self.assertEqual(column(report, "gap"), [0, None, None])
        self.assertEqual(column(report, "final_loss"), [0, 1, None])

    def test_a_run_without_steps_counts_in_nothing(self):
        (self.write_run("new", [], steps=1) / "metrics.jsonl").unlink()
        self.write_run("old", [3], seed=1)
        report = self.report("new", "old")
        self.assertEqual(column(report, "final_loss"), [None, 3])
        self.assertEqual(column(report, "gap"), [None, None])
        self.assertEqual(report["groups"][0]["final_loss"]["mean"], 3)
        self.assertRegex(report["warnings"][1], "new has no steps")


class Validation(Case):
    def write(self, name, val_losses, **options):
        folder = self.write_run(name, [1] * max(val_losses), **options)
        amend(folder, {step: {"val_loss": loss} for step, loss in val_losses.items()})

    def test_runs_and_groups_have_the_last_evaluation_and_its_gaps(self):
        self.write("a0", {1: 9, 3: 2})
        self.write("a1", {1: 9, 3: 4}, seed=1)
        self.write("b0", {1: 9, 3: 3}, precision="bf16")
        self.write("b1", {1: 9, 3: 5}, precision="bf16", seed=1)
        report = self.report(".")
        self.assertEqual(column(report, "val_loss"), [2, 4, 3, 5])
        self.assertEqual(column(report, "val_gap"), [0, 1, 0.5, 1.5])
        self.assertEqual(column(report, "paired_val_gap"), [None, None, 0.5, 0.25])
        group = report["groups"][1]
        self.assertEqual((group["val_step"], group["val_pairs"]), (3, 2))
        self.assertEqual((group["val_loss"]["mean"], group["paired_val_gap"]["mean"]), (4, 0.375))
        text = "\n".join(self.table(".", title="Groups"))
        self.assertRegex(text, r"\nbf16 .*4\.0000 .*1\.4142 \+37\.50% \+25\.00% to \+50\.00%\n")
        self.assertRegex(text, r"\nb1 .* 5\.0000 .*\+25\.00% ")

    def test_a_gap_is_between_evaluations_of_the_same_step(self):
        self.write("long", {2: 4, 4: 1})
        self.write("short", {2: 5, 3: 2})
        self.write("other", {1: 7})
        self.write_run("none", [1])
        report = self.report("long", "short", "other", "none")
        self.assertEqual(column(report, "val_step"), [4, 3, 1, None])
        self.assertEqual(column(report, "val_loss"), [1, 2, 7, None])
        self.assertEqual(column(report, "val_gap"), [0, 0.25, None, None])

    def test_an_evaluation_that_was_not_finite_is_not_passed_over(self):
        self.write("a", {1: 2, 2: None})
        self.assertEqual(self.table("a")[1], "a 2 1.0000 +0.00% non-finite non-finite 250 0")
        self.assertRegex(self.report("a")["warnings"][0], "validation loss .* first in step 2")


class Settings(Case):
    def test_data_is_judged_by_its_hash(self):
        self.write_run("a", [1])
        self.write_run("moved", [1], data="elsewhere.txt")
        self.write_run("edited", [1], record={"data": {"hash": "crc32c:1"}})
        report = self.report("a", "moved", "edited")
        self.assertEqual(column(report, "group"), [0, 0, 1])
        warning = "data differ (crc32c:0 in a, moved; crc32c:1 in edited)"
        self.assertIn(warning, report["warnings"][0])
        self.assertIn(warning, self.compare("a", "moved", "edited", "--html=").stderr)

    def test_options_that_the_recipe_resolves_and_unknown_keys_split_no_group(self):
        self.write_run("a", [1], recipe("delayed"), lr=1)
        ignored = {"fp8_stats": True, "fp8_margin": 3, "fp8_config": "x.json"}
        ignored |= {"fp8_stats_every": 5, "export_dtype": "bf16"}
        self.write_run("b", [1], recipe("delayed"), {"new": [1]}, lr=1.0, **ignored)
        self.assertEqual(column(self.report("a", "b"), "settings"), [{}, {}])

    def test_without_a_resolved_recipe_the_options_tell_runs_apart(self):
        for margin in (0, 2):
            path = self.write_run(f"m{margin}", [1], precision="fp8", fp8_margin=margin)
            record = json.loads((path / "run.json").read_text())
            del record["fp8"]
            (path / "run.json").write_text(json.dumps(record))
        self.assertRegex(self.table("m0", "m2")[0], "^run margin steps ")

    def test_six_recipes_on_three_seeds_fit_in_80_columns(self):
        names = []
        for name in ("fp32", "delayed", "current", "rowwise", "blockwise", "mxfp8"):
            for seed in (1, 2, 3):
                names.append(f"shakespeare-{name}-{seed}")
                fp8 = None if name == "fp32" else recipe(name)
                self.write_run(names[-1], [seed], fp8, seed=seed)
        lines = self.table(*names)
        self.assertEqual(sum(line.startswith("shakespeare-") for line in lines), 18)
        self.assertIn("blockwise, mxfp8: format=e4m3 power_of_two=true", lines)

    def test_an_option_has_one_column_unless_the_roles_differ(self):
        self.write_run("a", [1], recipe("current"))
        self.write_run("all", [1], recipe("current", margin=2))
        self.write_run("one", [1], recipe("current", weight={"margin": 2, "power_of_two": False}))
        self.assertRegex(self.table("a", "all")[0], "^run margin steps ")
        self.assertRegex(self.table("a", "one")[0], "^run weight.margin steps ")

    def test_custom_recipes_and_layer_rules_show(self):
        rules = [{"match": "down_proj", "precision": "bf16"}]
        self.write_run("a", [1], recipe("current"))
        self.write_run("b", [1], recipe("current", layers=rules))
        self.write_run("c", [1], recipe("current", custom="mine"))
        table = self.table("a", "b", "c")
        self.assertRegex(table[2], "^b current down_proj:precision=bf16 1.0000 ")
        self.assertRegex(table[3], r"^c current\+mine - 1.0000 ")

    def test_the_config_shows_only_where_the_model_name_does_not_explain_it(self):
        wider = {"model": {"hidden_size": 256}}
        self.write_run("a", [1])
        self.write_run("named", [1], record=wider, model="small")
        self.write_run("edited", [1], record=wider)
        self.assertRegex(self.table("a", "named")[0], "^run model steps ")
        self.assertRegex(self.table("a", "edited")[0], "^run model.hidden_size steps ")


class Names(Case):
    def test_names_are_distinct(self):
        for name in ("x/run", "y/run", "y/other"):
            self.write_run(name, [1])
        report = self.report("x/run/", "y/run", "y/other", "./y/other")
        self.assertEqual(column(report, "name"), ["x/run", "y/run", "other", "other #2"])

    def test_control_characters_do_not_reach_the_terminal(self):
        name = "a\x1b[2J\x9b\u202e\nb\udcff"
        self.write_run(name, [None], freeze="\x07", **{"key\x1b": 1})
        self.write_run("plain", [1], freeze="", **{"key\x1b": 2})
        for flags in ([], ["--json"]):
            result = self.compare(name, "plain", *flags)
            self.assertTrue((result.stdout + result.stderr).replace("\n", "").isprintable())
            self.assertIn(r"a\x1b[2J\x9b\u202e\nb\xff", result.stderr)
        self.assert_refused(r"gone\\x1b", "gone\x1b")


class Parents(Case):
    def setUp(self):
        super().setUp()
        for name in ("b-10", "b-2", "a", ".hidden", "deeper/c"):
            self.write_run(f"study/{name}", [1])
        (self.folder / "study/notes.txt").touch()

    def names(self, *args):
        return column(self.report(*args), "name")

    def test_the_runs_directly_inside_come_in_natural_order(self):
        self.assertEqual(self.names("study"), ["a", "b-2", "b-10"])

    def test_a_run_named_beforehand_is_the_reference_and_comes_once(self):
        args = "./study/b-10/", "study"
        self.assertEqual(self.names(*args), ["b-10", "a", "b-2"])
        self.assertEqual(self.report(*args)["reference"], "b-10")
        self.assertIn("reference, which is b-10.", self.compare(*args).stdout.splitlines()[0])

    def test_a_run_named_afterwards_comes_once(self):
        self.assertEqual(self.names("study", "study/b-2", "study"), ["a", "b-2", "b-10"])

    def test_the_folder_of_a_run_is_no_parent(self):
        self.write_run("study/a/inner", [1])
        self.assertEqual(self.names("study/a"), ["a"])


if __name__ == "__main__":
    unittest.main()
