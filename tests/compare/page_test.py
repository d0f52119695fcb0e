"""What the page holds. These read the data that it draws, and browser_test.py the drawing."""

import base64
import hashlib
import html
import json
import os
import unittest
from html.parser import HTMLParser

from harness import Case, amend, recipe, stats, write_lines


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.scripts, self.text = [], [], ""
        self.feed(text)
        data = json.loads(self.scripts[0])
        self.runs, self.groups = data["runs"], data["groups"]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "script":
            self.scripts.append("")

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts[-1] += data
        else:
            self.text += data


class PageTest(Case):
    def page(self, *args):
        self.compare(*args)
        return Page((self.folder / "compare.html").read_text())

    def grid(self, lines, **options):
        write_lines(self.write_run("a", [1], recipe("delayed"), **options) / "fp8.jsonl", lines)
        return self.page("a").runs[0]["fp8"]

    def test_paths_mean_the_callers_folder_under_bazel_run(self):
        self.write_run("caller/a", [1])
        caller = self.folder / "caller"
        env = os.environ | {"BUILD_WORKING_DIRECTORY": str(caller)}
        for flag in ("--no_html", "--html="):
            self.compare("a", flag, env=env)
        self.assertEqual(os.listdir(caller), ["a"])
        self.assertIn(f"wrote {caller.resolve()}/compare.html", self.compare("a", env=env).stderr)
        self.assertEqual(sorted(os.listdir(caller)), ["a", "compare.html"])

    def test_the_page_may_run_its_own_scripts_and_load_nothing(self):
        self.write_run("a", [1])
        page = self.page("a")
        self.assertFalse([tag for tag, attrs in page.tags if {"src", "href"} & set(attrs)])
        (policy,) = (attrs["content"] for _, attrs in page.tags if "http-equiv" in attrs)
        self.assertIn("default-src 'none'", policy)
        _, library, script = page.scripts
        self.assertIn("plotly.js", library[:100])
        for text in (library, script):
            self.assertIn(base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(), policy)
        self.assertIn("No run has FP8 statistics", page.text)

    def test_names_stay_text(self):
        run = "<img src=x onerror=f()><!--&lt;%{x}$data"
        tensor = f"</script>{run}"
        folder = self.write_run(run, [None], freeze=tensor)
        write_lines(folder / "fp8.jsonl", [stats(1, tensor, snr_db=1)])
        self.write_run("b", [1], freeze="")
        page = self.page(run, "b")
        self.assertNotIn("img", [tag for tag, _ in page.tags])
        self.assertEqual(len(page.scripts), 3)
        self.assertIn(f"Warning: {run} has a loss", page.text)
        # The reference, the warning, the run, and the heading and the row of its worst tensor.
        self.assertEqual(page.text.count(run), 5)
        for entry, name in ((page.runs[0], run), (page.runs[0]["fp8"]["tensors"][0], tensor)):
            self.assertEqual(entry["name"], name)
            self.assertNotRegex(entry["label"], "[<>%]")
            self.assertEqual(html.unescape(entry["label"]), name)

    def test_phases_show_and_stay_text(self):
        self.write_phases("a", 3, {"freeze": "x"}, {"first_step": 3, "freeze": "<img src=x>"})
        page = self.page("a")
        self.assertIn("x, <img src=x> from step 3", page.text)
        self.assertIn("Warning: a was resumed with other settings", page.text)
        self.assertNotIn("img", [tag for tag, _ in page.tags])

    def test_long_names_that_differ_in_the_middle_have_different_labels(self):
        names = [f"{'x' * 30}{middle}{'x' * 30}" for middle in "ab"]
        for name in names:
            self.write_run(name, [1])
        self.assertEqual([run["label"] for run in self.page(*names).runs], names)

    def test_curves_hold_the_losses_and_the_gaps_as_they_stood(self):
        self.write_run("a0", [4, 4, 4, 4])
        self.write_run("a1", [2, 2, 2, 2], seed=1)
        self.write_run("b1", [4, 2, 3, None], seed=1, precision="bf16")
        run = self.page("a0", "a1", "b1", "--last=2").runs[2]
        steps = [1, 2, 3, 4]
        self.assertEqual(
            run["loss"], {"steps": steps, "values": [4, 2, 3, None], "not_finite": [4]}
        )
        self.assertEqual(run["gap"], {"steps": steps, "values": [0, -0.25, -0.375, None]})
        self.assertEqual(run["paired_gap"], {"steps": steps, "values": [1, 0.5, 0.25, None]})

    def test_a_group_is_a_mean_in_a_band_over_the_steps_that_its_runs_share(self):
        for name, losses, val in (("a0", [4, 4, 4], 4), ("a1", [2, 2, 2], 2)):
            amend(self.write_run(name, losses, seed=int(name[1])), {2: {"val_loss": val}})
        for name, losses, val in (("b0", [5, 6, 9], 5), ("b1", [4, None], 3)):
            folder = self.write_run(name, losses, seed=int(name[1]), precision="bf16", steps=3)
            amend(folder, {2: {"val_loss": val}})
        group = self.page(".", "--last=1").groups[1]
        self.assertEqual(group["name"], "bf16")
        band = {"values": [4.5, None], "low": [4, None], "high": [5, None]}
        self.assertEqual(group["loss"], {"steps": [1, 2], **band, "not_finite": [2]})
        band = {"values": [0.625, None], "low": [0.25, None], "high": [1, None]}
        self.assertEqual(group["paired_gap"], {"steps": [1, 2], **band})
        self.assertEqual(group["val_loss"], {"steps": [2], "values": [4], "low": [3], "high": [5]})
        band = {"values": [0.375], "low": [0.25], "high": [0.5]}
        self.assertEqual(group["paired_val_gap"], {"steps": [2], **band})

    def test_a_record_stands_for_the_steps_since_the_last_but_not_for_a_longer_pause(self):
        steps = (3, 6, 15, 16)
        grid = self.grid([stats(step, snr_db=step) for step in steps], fp8_stats_every=3)
        self.assertEqual(grid["ends"], [3, 6, 7, 8, 9, 10, 11, 12, 15, 16])
        self.assertEqual(grid["tensors"][0]["snr_db"], [3, 6, *[None] * 6, 15, 16])

    def test_sparse_records_of_a_long_run_leave_no_holes(self):
        grid = self.grid([stats(step) for step in range(7, 1401, 7)], fp8_stats_every=7)
        self.assertEqual(grid["width"], 4)
        self.assertEqual(grid["tensors"][0]["saturated"], [0] * 200)

    def test_a_tensor_may_change_its_format_or_run_in_bf16(self):
        fp4 = {"format": "e2m1", "scale": None, "scale_min": 2, "scale_max": 8}
        tensor, _ = self.grid([stats(1, **fp4), stats(2, "u"), stats(3)])["tensors"]
        self.assertEqual((tensor["format"], tensor["limit"]), ("e2m1/e4m3", [3, None, 2]))

    def test_a_run_with_torn_last_lines_still_plots(self):
        folder = self.write_run("a", [3, 2, 1])
        write_lines(folder / "fp8.jsonl", [stats(1), stats(1, "u"), stats(2), stats(2, "u")])
        for path in (folder / "metrics.jsonl", folder / "fp8.jsonl"):
            path.write_text(path.read_text()[:-9])
        page = self.page("a")
        self.assertEqual(page.runs[0]["loss"]["values"], [3, 2])
        self.assertEqual([t["amax"] for t in page.runs[0]["fp8"]["tensors"]], [[1, 1], [1, None]])
        for warning in ("metrics.jsonl:3: the last line is torn", "fp8.jsonl:4: ", "unfinished"):
            self.assertIn(warning, page.text)

    def test_a_run_that_has_only_started_still_has_a_page(self):
        (self.write_run("a", [], steps=9) / "fp8.jsonl").write_text('{"st')
        self.write_run("b", [1])
        page = self.page("a", "b")
        self.assertIsNone(page.runs[1]["gap"])
        self.assertIn("No run has FP8 statistics", page.text)

    def test_the_limit_is_the_largest_value_over_the_smallest_scale(self):
        e4m3, e5m2 = self.grid(
            [
                stats(1, amax=3, saturated=0.5),
                stats(2, scale=None, scale_min=112, scale_max=448, underflowed=0.25),
                stats(3, amax=0, scale=None),
                stats(4, amax=None),
                stats(1, "u", format="e5m2", scale=1024),
            ]
        )["tensors"]
        self.assertEqual(e4m3["amax"], [3, 1, 0, None])
        self.assertEqual(e4m3["limit"], [2, 4, None, 2])
        self.assertEqual(e4m3["saturated"], [0.5, 0, 0, 0])
        self.assertEqual(e4m3["underflowed"], [0, 0.25, 0, 0])
        self.assertEqual((e4m3["over"], e4m3["not_finite"]), ([0], [3]))
        self.assertEqual(e5m2["limit"][0], 56)

    def test_tensors_are_ordered_by_layer(self):
        names = ["layers.2.q", "layers.2.down", "layers.10.q", "lm_head"]
        grid = self.grid([stats(1, names[index]) for index in (3, 2, 0, 1)])
        self.assertEqual([tensor["name"] for tensor in grid["tensors"]], names)

    def test_spikes_survive_in_buckets_of_statistics(self):
        lines = [stats(step, snr_db=31) for step in range(1, 1201)]
        lines[9] = stats(10, amax=7, scale=56, underflowed=0.25, snr_db=-2.5)
        lines[10] = stats(11, amax=3, saturated=0.5)
        lines[20] = stats(21, amax=None)
        grid = self.grid(lines)
        (tensor,) = grid["tensors"]
        self.assertEqual((grid["width"], len(tensor["amax"])), (4, 300))
        self.assertEqual(tensor["amax"][1:4], [1, 7, 1])
        self.assertEqual(tensor["limit"][1:4], [2, 8, 2])
        self.assertEqual(tensor["saturated"][1:4], [0, 0.5, 0])
        self.assertEqual(tensor["underflowed"][1:4], [0, 0.25, 0])
        self.assertEqual(tensor["snr_db"][1:4], [31, -2.5, 31])
        self.assertEqual((tensor["over"], tensor["not_finite"]), ([2], [5]))

    def test_many_runs_share_a_bounded_number_of_cells(self):
        lines = [stats(step, f"t{n}") for step in (1, 384) for n in range(140)]
        write_lines(self.write_run("a", [1]) / "fp8.jsonl", lines)
        grids = [run["fp8"] for run in self.page(*["a"] * 15).runs]
        self.assertEqual({grid["width"] for grid in grids}, {2})
        cells = sum(len(tensor["amax"]) for grid in grids for tensor in grid["tensors"])
        self.assertEqual(cells, 15 * 140 * 192)

    def test_spikes_survive_in_long_curves(self):
        self.write_run("a", [2] * 10_000)
        self.write_run("b", [2] * 1233 + [6] + [2] * 8766, seed=1)
        run = self.page("a", "b", "--last=1").runs[1]
        for curve, spike in ((run["loss"], 6), (run["gap"], 2)):
            self.assertLessEqual(len(curve["steps"]), 1002)
            self.assertEqual(curve["steps"][-1], 10_000)
            self.assertEqual(curve["values"][curve["steps"].index(1234)], spike)


if __name__ == "__main__":
    unittest.main()
