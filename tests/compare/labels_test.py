"""Runs whose settings differ have different labels."""

import re
import unittest

from harness import Case, capped, column, fp4, recipe


def rules(*layers):
    return {"fp8": recipe("delayed", layers=layers)}


class Labels(Case):
    def labels(self, *runs):
        """The cells between each run's name and its steps. No two of `runs` may be grouped."""
        names = [f"r{index}" for index in range(len(runs))]
        for name, run in zip(names, runs, strict=True):
            self.write_run(name, [1], **run)
        self.assertEqual(column(self.report(*names), "group"), list(range(len(runs))))
        rows = [line for line in self.table(*names) if re.match(r"r\d ", line)][: len(runs)]
        return [re.sub(r"^r\d |( 1)? 1\.0000 .*", "", line) for line in rows]

    def test_rules_show_their_keys(self):
        keys = [{"margin": 2}, {"history": 2}, {"max_headroom": 2}, {"weight": {"margin": 2}}]
        self.assertEqual(
            self.labels(*(rules({**key, "match": "down_proj"}) for key in keys)),
            [f"down_proj:{k}=2" for k in ("margin", "history", "max_headroom", "weight.margin")],
        )

    def test_no_rules_read_the_same_with_and_without_fp8(self):
        labels = self.labels({}, rules(), rules({"match": "a", "margin": 2}))
        self.assertEqual(labels, ["fp32 -", "delayed -", "delayed a:margin=2"])

    def test_a_long_value_is_cut(self):
        labels = self.labels({"freeze": "a" * 99}, {"freeze": "b"})
        self.assertEqual(labels, [f"{'a' * 22}...{'a' * 22}", "b"])

    def test_long_values_that_differ_in_the_middle_are_whole(self):
        values = [f"{'x' * 30}{middle}{'x' * 30}" for middle in "ab"]
        self.assertEqual(self.labels(*({"freeze": value} for value in values)), values)

    def test_values_that_would_look_alike_are_quoted(self):
        labels = self.labels(*({"freeze": value} for value in ("", "-")), {})
        self.assertEqual(labels, ['""', '"-"', "-"])

    def test_a_space_at_the_end_shows(self):
        self.assertEqual(self.labels({"freeze": "a"}, {"freeze": "a "}), ['"a"', '"a "'])

    def test_a_pattern_cannot_pass_for_a_key(self):
        one, two = self.labels(rules({"match": "a", "margin": 2}), rules({"match": "a:margin=2"}))
        self.assertNotEqual(one, two)

    def test_a_setting_that_one_run_lacks_shows(self):
        self.assertEqual(self.labels({}, {"new": 1}), ["-", "1"])

    def test_a_recipe_key_that_one_run_lacks_shows(self):
        runs = {"fp8": recipe("current")}, {"fp8": recipe("current", emulate=True)}
        self.assertEqual(self.labels(*runs), ["-", "true"])

    def test_a_recipe_without_max_headroom_had_no_cap(self):
        self.assertEqual(
            self.labels({"fp8": recipe("delayed")}, {"fp8": capped(10)}), ["null", "10"]
        )
        self.write_run("uncapped", [1], capped(None))
        self.assertEqual(column(self.report("r0", "uncapped"), "group"), [0, 0])

    def test_a_record_without_the_kernel_flags_ran_as_their_defaults_and_the_tiles_do(self):
        flags = {"reduce": "", "reduce_dtype": "fp32", "tune_products": False, "attention": "auto"}
        self.write_run("old", [1], fp8=recipe("current"))
        for ran in ("tiled", "cudnn"):
            self.write_run(ran, [1], recipe("current"), {"attention": ran}, **flags)
        self.assertEqual(column(self.report("old", "tiled", "cudnn"), "group"), [0, 0, 1])

    def test_rules_for_the_first_and_last_blocks_read_as_such(self):
        labels = self.labels(
            rules({"last_blocks": 2, "precision": "bf16"}),
            rules({"first_blocks": 1, "last_blocks": 1, "margin": 1}),
            rules({"first_blocks": 3, "match": "q", "margin": 1}),
        )
        self.assertEqual(
            labels,
            [
                "last 2 blocks:precision=bf16",
                "first block and last block:margin=1",
                "first 3 blocks:q:margin=1",
            ],
        )

    def test_a_recipe_says_how_it_differs_from_its_defaults_even_if_no_run_has_those(self):
        self.write_run("a", [1])
        self.write_run("b", [1], fp4("nvfp4", hadamard=False, forward="bf16"))
        self.assertIn("nvfp4: hadamard=false forward=bf16", self.table("a", "b"))


class GroupLabels(Case):
    def labels(self, *runs):
        for index, run in enumerate(runs):
            self.write_run(f"r{index}", [1], **run)
        return [group["label"] for group in self.report(".")["groups"]]

    def test_a_label_has_the_recipe_and_what_is_not_its_default(self):
        labels = {
            "fp32": None,
            "nvfp4": fp4("nvfp4"),
            "nvfp4 stochastic_rounding=false": fp4("nvfp4", stochastic_rounding=False),
            "nvfp4 weight_gradient=bf16": fp4("nvfp4", weight_gradient="bf16"),
            "mxfp4 stochastic_rounding=true": fp4("mxfp4", stochastic_rounding=True),
            "mxfp4 scale_rounding=rceil": fp4("mxfp4", scale_rounding="rceil"),
            "delayed margin=2": capped(margin=2) | {"stochastic_rounding": None},
            "current format=hybrid": recipe("current"),
            "current format=e4m3": recipe("current", format="e4m3"),
        }
        self.assertEqual(self.labels(*({"fp8": fp8} for fp8 in labels.values())), list(labels))

    def test_planned_changes_of_recipe_are_a_setting(self):
        rule = {"match": "q", "margin": 1}
        changes = (
            {"from_step": 251, "precision": "bf16"},
            {"from_step": 9, "recipe": "delayed", "layers": [rule]},
            {"from_step": 3, "precision": "fp8"},
        )
        self.assertEqual(
            self.labels({}, *({"fp8": fp4("nvfp4", phases=[change])} for change in changes)),
            [
                "fp32",
                "nvfp4 then bf16 from step 251",
                "nvfp4 then delayed layers=q:margin=1 from step 9",
                "nvfp4 then quantised from step 3",
            ],
        )
        self.assertEqual(self.report(".")["warnings"], [])

    def test_other_settings_show_in_every_label(self):
        self.assertEqual(self.labels({"lr": 1}, {"lr": 2}), ["fp32 lr=1", "fp32 lr=2"])

    def test_groups_that_would_read_alike_name_a_run(self):
        self.assertEqual(self.labels({"steps": 1}, {"steps": 2}), ["fp32 (r0)", "fp32 (r1)"])


if __name__ == "__main__":
    unittest.main()
