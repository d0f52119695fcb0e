"""The text fits 80 columns, which `Case.table` checks, and loses nothing that matters."""

import unicodedata
import unittest

from harness import STUDY_TENSORS, Case, stats, write_lines


class Terminal(Case):
    def test_a_study_of_21_runs_is_short_and_has_a_line_for_each_run(self):
        self.write_study()
        lines = self.table("study", title="Groups")
        self.assertLess(len(lines), 150)
        label = "nvfp4 stochastic_rounding=false"
        for loss in ("2.0818", "2.1849"):
            self.assertRegex(
                "\n".join(lines), rf"\n{label} {loss} \S+ \+2.50% \+2.50% to \+2.50%\n"
            )
        name = "nvfp4-no_stochastic_rounding-0"
        self.assertEqual(
            lines[lines.index(label) + 1], f"{name} 2.0612 +2.50% 2.1633 +2.50% 41,000"
        )
        start = lines.index(f"{name}, paired gap +2.50%")
        self.assertEqual(
            lines[start + 1 : start + 4],
            [
                f"{STUDY_TENSORS[0]} 17.0 5.000% 0",
                f"{STUDY_TENSORS[1]} 17.2 15.000% 0.250%",
                f"{STUDY_TENSORS[-1]} 19.8 5.000% 2.750%",
            ],
        )

    def test_many_settings_are_split_into_panels_that_name_the_runs(self):
        for name in "ab":
            self.write_run(name, [1], **{f"setting_{n}": f"{name}{n}" for n in range(20)})
        rows = [line.split() for line in self.table("a", "b") if line.startswith("b ")]
        self.assertGreater(len(rows), 2)
        self.assertEqual(
            [cell for row in rows for cell in row[1:]][:20], [f"b{n}" for n in range(20)]
        )

    def test_long_and_wide_text_is_wrapped_whole(self):
        for seed in range(2):
            for last in "ab":
                folder = self.write_run(
                    f"{'名' * 70}{last}{seed}", [1], seed=seed, freeze=last * 99
                )
                write_lines(folder / "fp8.jsonl", [stats(1, "量 " + "量" * 200, snr_db=1)])
        text = self.compare("--no_html", ".").stdout
        for line in text.splitlines():
            wide = sum(unicodedata.east_asian_width(c) == "W" for c in line)
            self.assertLessEqual(len(line) + wide, 80, line)
        self.assertEqual(text.count("量"), 4 * 201)


if __name__ == "__main__":
    unittest.main()
