"""Runs whose settings differ have different labels."""

import unittest

from harness import ROLES, Case, column, recipe


def rules(*layers):
    return {"fp8": recipe("delayed", layers=layers)}


def capped(max_headroom):
    fp8 = recipe("delayed")
    return {"fp8": fp8 | {role: fp8[role] | {"max_headroom": max_headroom} for role in ROLES}}


class Labels(Case):
    def labels(self, *runs):
        """The cells between each run's name and its steps. No two of `runs` may be grouped."""
        names = [f"r{index}" for index in range(len(runs))]
        for name, run in zip(names, runs, strict=True):
            self.write_run(name, [1], **run)
        self.assertEqual(column(self.report(*names), "group"), list(range(len(runs))))
        return [" ".join(line.split()[1:-5]) for line in self.table(*names)[1 : len(runs) + 1]]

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
        self.assertEqual(self.labels({"fp8": recipe("delayed")}, capped(10)), ["null", "10"])
        self.write_run("uncapped", [1], **capped(None))
        self.assertEqual(column(self.report("r0", "uncapped"), "group"), [0, 0])

    def test_a_record_without_the_kernel_flags_ran_as_their_defaults_and_the_tiles_do(self):
        flags = {"reduce": "", "reduce_dtype": "fp32", "tune_products": False, "attention": "auto"}
        self.write_run("old", [1], fp8=recipe("current"))
        for ran in ("tiled", "cudnn"):
            self.write_run(ran, [1], recipe("current"), {"attention": ran}, **flags)
        self.assertEqual(column(self.report("old", "tiled", "cudnn"), "group"), [0, 0, 1])


if __name__ == "__main__":
    unittest.main()
