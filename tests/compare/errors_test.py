"""Bad input and bad surroundings end in one line and exit code 1."""

import os
import resource
import unittest

from harness import Case, write_lines

STEP_1, STEP_2 = b'{"step":1,"loss":1}\n', b'{"step":2,"loss":1}\n'


class Input(Case):
    def test_flags(self):
        self.assert_refused("RUN_DIR")
        self.assert_refused("--last must be", "a", "--last=0")
        self.assert_refused("--last: invalid", "a", "--last=many")
        self.assert_refused("--worst must be", "a", "--worst=-1")
        self.assert_refused("unrecognized.*--jsno", "a", "--jsno")
        self.assert_refused("the limit is 256", *["a"] * 257)

    def test_folders(self):
        self.assert_refused('"absent" does not exist', "absent")
        self.assert_refused(r"\. has no run.json", ".")
        metrics = self.write_run("a", [1]) / "metrics.jsonl"
        self.assert_refused("is not a folder", "a/run.json")
        metrics.unlink()
        os.mkfifo(metrics)
        self.assert_refused("metrics.jsonl is not a regular file", "a")

    def test_a_parent_of_too_many_runs(self):
        for number in range(257):
            (self.folder / str(number)).mkdir()
            (self.folder / str(number) / "run.json").touch()
        self.assert_refused("257 runs are too many", ".")

    def test_run_json(self):
        path = self.write_run("a", [1]) / "run.json"
        options = '{"format_version":1,"options":%s}'
        for text, reason in (
            ('{"format_version":2,"options":[]}', "format_version 2"),
            ('{"format_version":1,', "truncated"),
            (options % "[]", "Expected `object`.*options"),
            (options % '{"steps":"9"}', "steps is not an integer"),
            (options % f'{{"x":{"[" * 20}{"]" * 20}}}', "nested"),
            (options % f'{{"x":{"[" * 100_000}}}', "recursion"),
            (" " * (64 << 20) + "{}", "larger than 64 MiB"),
        ):
            with self.subTest(reason):
                path.write_text(text)
                self.assert_refused(f"a/run.json.*{reason}", "a")

    def test_phases(self):
        sound = {"first_step": 1, "options": {}}
        for index, (phases, reason) in enumerate(
            (
                (None, "Expected `array`.*phases"),
                ([], "phases is empty"),
                ([sound, 3], r"Expected `object`.*phases\[1\]"),
                ([{"options": {}}], r"missing.*first_step.*phases\[0\]"),
                ([{"first_step": 1}], r"missing.*options.*phases\[0\]"),
                ([sound | {"first_step": 0}], r">= 1.*phases\[0\].first_step"),
                ([sound | {"first_step": "1"}], r"got `str`.*phases\[0\].first_step"),
                ([sound | {"data": {}}], r"missing.*hash.*phases\[0\].data"),
                ([sound, sound | {"options": {"seed": []}}], r"phases\[1\]: options.seed is not"),
            )
        ):
            with self.subTest(reason):
                self.write_run(str(index), [1], record={"phases": phases})
                self.assert_refused(f"{index}/run.json: .*{reason}", str(index))

    def test_metrics(self):
        path = self.write_run("a", [1]) / "metrics.jsonl"
        for rest, reason in (
            (b'{"step":2,"lo\n' + STEP_2, "(malformed|truncated)"),
            (b"\xff\n" + STEP_2, "malformed"),
            (b'{"step":2,"loss":"1"}\n', "got `str`.*loss"),
            (b'{"step":2}\n', "missing.*loss"),
            (b'{"step":2,"loss":1,"val_loss":[]}\n', "got `array`.*val_loss"),
            (STEP_1, "step 1 cannot follow step 1"),
            (b"x" * (2 << 20), "longer than 1 MiB"),
        ):
            with self.subTest(reason):
                path.write_bytes(STEP_1 + rest)
                self.assert_refused(f"a/metrics.jsonl:2: .*{reason}", "a")

    def test_fp8_statistics(self):
        path = self.write_run("a", [1]) / "fp8.jsonl"
        line = {"step": 1, "tensor": "t", "format": "e4m3", "amax": 1}
        for lines, reason in (
            ([line | {"format": "e3m4"}], "1: .*e3m4"),
            ([line | {"step": 0}], "1: step 0"),
            ([line | {"tensor": "t" * 257}], "1: a name of over 256"),
            ([line | {"tensor": str(n)} for n in range(8193)], "8193: more than 8192 tensors"),
        ):
            with self.subTest(reason):
                write_lines(path, lines)
                self.assert_refused(f"a/fp8.jsonl:{reason}", "a")


class Output(Case):
    def setUp(self):
        super().setUp()
        self.write_run("a", [1])

    def test_a_closed_pipe(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        self.assert_refused("standard output: Broken pipe", "a", "--no_html", stdout=writer)

    def test_only_an_earlier_page_is_replaced(self):
        page = self.folder / "compare.html"
        page.write_text("<!DOCTYPE html>\nmine")
        self.assert_refused("compare.html is not a page made by this tool", "a")
        self.assertEqual(page.read_text(), "<!DOCTYPE html>\nmine")
        self.assert_refused("a is not a page", "a", "--html=a")
        self.assert_refused("cannot write absent/p.html", "a", "--html=absent/p.html")
        self.assert_refused("cannot write absent/", "a", "--html=absent/")
        page.unlink()
        self.compare("a")
        self.compare("a", "--last=7")
        self.assertIn("last 7 steps", page.read_text())

    def test_a_failed_write_leaves_the_earlier_page_and_nothing_else(self):
        self.compare("a")
        before = (self.folder / "compare.html").read_bytes()

        def limit_file_size():
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

        self.assert_refused("cannot write compare.html", "a", preexec_fn=limit_file_size)
        self.assertEqual((self.folder / "compare.html").read_bytes(), before)
        self.assertEqual(sorted(os.listdir(self.folder)), ["a", "compare.html"])


if __name__ == "__main__":
    unittest.main()
