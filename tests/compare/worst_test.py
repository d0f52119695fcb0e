"""Each run's worst tensors."""

import unittest

from harness import Case, recipe, stats, write_lines

FAULT = "model.layers.1.mlp.up_proj.weight"


def faulty(step):
    """Sound tensors, a weight that underflows wholly, and the tensor of zeros that follows it."""
    return [
        stats(step, "fp4", format="e2m1", snr_db=17, underflowed=0.15, saturated=0.04),
        stats(step, "zeros", amax=0, scale=1, snr_db=None),
        stats(step, FAULT, snr_db=0, underflowed=1),
        stats(step, "gradient", format="e5m2", snr_db=25),
    ]


class Worst(Case):
    def write(self, name, lines, **options):
        write_lines(self.write_run(name, [1], recipe("delayed"), **options) / "fp8.jsonl", lines)

    def worst(self, *args):
        return self.report(*args)["runs"][0]["worst_tensors"]

    def names(self, *args):
        return [entry["tensor"] for entry in self.worst(*args)]

    def test_a_weight_that_underflows_wholly_is_the_first_line_of_all_runs(self):
        self.write("a", [stats(1, format="e2m1", snr_db=15, underflowed=0.2)])
        self.write("b", faulty(1) + faulty(2), lr=1)
        self.assertEqual(
            self.table(".", title="Worst tensors")[1:3],
            ["b, gap +0.00%", f"{FAULT} e4m3 0.0 100.000% 0"],
        )
        figures = {"snr_db": 0, "underflowed": 1, "saturated": 0}
        why = ["snr_db", "underflowed"]
        first = {"tensor": FAULT, "formats": ["e4m3"], **figures, "worst_by": why}
        self.assertEqual(self.worst("b")[0], first)
        self.assertEqual(self.names("b"), [FAULT, "fp4", "gradient"])

    def test_without_an_snr_the_shares_out_of_range_decide(self):
        self.write("a", [{k: v for k, v in line.items() if k != "snr_db"} for line in faulty(1)])
        self.assertEqual(self.names("a"), [FAULT, "fp4"])
        self.assertIsNone(self.worst("a")[0]["snr_db"])

    def test_each_measure_has_its_own_worst(self):
        self.write(
            "a",
            [
                stats(1, "clamped", snr_db=30, saturated=0.02),
                stats(1, "second", snr_db=21, saturated=0.01, underflowed=0.01),
                stats(1, "flushed", snr_db=29, underflowed=0.02),
                stats(1, "noisy", snr_db=20),
            ],
        )
        self.assertEqual(
            [(entry["tensor"], entry["worst_by"]) for entry in self.worst("a", "--worst=1")],
            [("noisy", ["snr_db"]), ("flushed", ["underflowed"]), ("clamped", ["saturated"])],
        )
        self.assertEqual(self.names("a", "--worst=2"), ["noisy", "second", "flushed", "clamped"])

    def test_a_few_ruined_steps_outweigh_a_steady_low_snr(self):
        lines = []
        for step in range(1, 11):
            ruined = {"snr_db": 0, "underflowed": 1} if step == 4 else {"snr_db": 60}
            lines += [stats(step, "steady", snr_db=17), stats(step, "once", **ruined)]
        self.write("a", lines)
        first = self.worst("a")[0]
        self.assertEqual(
            (first["tensor"], first["snr_db"], first["underflowed"]), ("once", 10, 0.1)
        )

    def test_means_cover_only_the_steps_in_which_a_tensor_was_cast(self):
        self.write("a", [stats(1, saturated=0.5), stats(2, "u"), stats(3, format="e2m1")])
        (entry,) = self.worst("a")
        self.assertEqual((entry["saturated"], entry["formats"]), (0.25, ["e4m3", "e2m1"]))

    def test_an_absurd_snr_is_still_ranked(self):
        self.write("a", [stats(1, "high", snr_db=1e300), stats(1, "low", snr_db=-1e300)])
        self.assertEqual(self.names("a"), ["low", "high"])

    def test_many_runs_list_fewer_tensors_each(self):
        self.write("a", [stats(1, f"t{n}", snr_db=n) for n in range(9)])
        self.assertEqual([len(self.worst(*["a"] * runs)) for runs in (4, 5)], [3, 1])

    def test_unreadable_statistics_do_not_stop_the_tables(self):
        self.write("a", [stats(1, format="e3m4")])
        report = self.report("a")
        self.assertEqual(report["runs"][0]["worst_tensors"], [])
        self.assertRegex(report["warnings"][0], "fp8.jsonl:1: .*e3m4.* of a are left out")
        self.assertEqual(self.report("a", "--worst=0")["warnings"], [])


if __name__ == "__main__":
    unittest.main()
