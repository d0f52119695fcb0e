"""What Firefox draws. browser_test.sh runs this."""

import json
import os
import sys
import unittest

from harness import STUDY_TENSORS, Case, amend, stats, write_lines
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.firefox.service import Service
from selenium.webdriver.support.ui import Select, WebDriverWait

GROUPS = [
    "bf16",
    "delayed",
    "mxfp4",
    "nvfp4",
    "nvfp4 hadamard=false",
    "nvfp4 stochastic_rounding=false",
    "nvfp4 weight_tiles=false",
]

# Runs before the page's own scripts.
WATCH = """() => {
  window.problems = [];
  addEventListener("error", (event) => problems.push(event.message));
  addEventListener("unhandledrejection", (event) => problems.push(`${event.reason}`));
  addEventListener("securitypolicyviolation", (event) => problems.push(event.violatedDirective));
}"""

# The share of each heat map's picture that is not transparent, and of it that is nearly black.
PIXELS = """
return Promise.all([...document.querySelectorAll("#heat .hm image")].map(async (drawn) => {
  const image = Object.assign(new Image(), {src: drawn.href.baseVal});
  await image.decode();
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  const {data} = context.getImageData(0, 0, image.width, image.height);
  let [painted, dark] = [0, 0];
  for (let i = 0; i < data.length; i += 4) {
    painted += data[i + 3] > 0;
    dark += data[i + 3] > 0 && data[i] + data[i + 1] + data[i + 2] < 100;
  }
  return {painted: painted / (data.length / 4), dark: dark / (data.length / 4)};
}));
"""


class Browser(Case):
    @classmethod
    def setUpClass(cls):
        options = webdriver.FirefoxOptions()
        options.binary_location = f"{sys.prefix}/bin/FirefoxApp/firefox"
        options.add_argument("-headless")
        options.enable_bidi = True
        # Firefox is packaged as Mozilla built it, and does not look for GTK in the environment.
        env = os.environ | {"LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
        cls.browser = webdriver.Firefox(options, Service(f"{sys.prefix}/bin/geckodriver", env=env))
        cls.addClassCleanup(cls.browser.quit)
        cls.browser.set_window_size(1400, 1000)
        cls.browser.script.pin(WATCH)

    def tearDown(self):
        self.assertEqual(self.script("return problems"), [])

    def script(self, text, *args):
        return self.browser.execute_script(text, *args)

    def open(self, *args):
        self.compare(*args)
        self.browser.get((self.folder / "compare.html").as_uri())

    def expect(self, observe, expected):
        """Plotly may finish drawing after the call that asked for it."""
        try:
            WebDriverWait(self.browser, 30, 0.05).until(lambda _: observe() == expected)
        finally:
            self.assertEqual(observe(), expected)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.script(script, selector)

    def expect_texts(self, selector, expected):
        self.expect(lambda: self.texts(selector), expected)

    def expect_count(self, selector, expected):
        self.expect(lambda: len(self.texts(selector)), expected)

    def menu(self, name):
        return Select(self.browser.find_element(By.ID, name))

    def hover_over_heat(self, share_from_top):
        """The text of the label, which plotly updates some time after the pointer moves."""
        area = self.browser.find_element(By.CSS_SELECTOR, "#heat .nsewdrag")
        self.script("arguments[0].scrollIntoView({block: 'center'})", area)
        down = round((share_from_top - 0.5) * area.size["height"])
        webdriver.ActionChains(self.browser).move_to_element_with_offset(area, 0, down).perform()
        return "".join(self.texts("#heat .hovertext"))

    def top_of(self, axis):
        return self.script("return curves._fullLayout[arguments[0]].range[1]", axis)

    def test_a_study_leads_with_its_groups_as_means_in_bands(self):
        self.write_study()
        self.open("study")
        self.expect_texts("h2", ["Groups", "Curves", "Tensors", "Runs", "Worst tensors"])
        self.expect_texts("#curves .legendtext", GROUPS)
        titles = ["Training loss", "Validation loss", "Paired gap in training loss"]
        titles += ["Paired gap in validation loss", "Gradient norm", "Learning rate"]
        self.expect_texts("#curves .annotation-text", titles)
        for panel, count in {
            "xy": 7,
            "x2y2": 7,
            "x3y3": 6,
            "x4y4": 6,
            "x5y5": 7,
            "x6y6": 7,
        }.items():
            for shape in ("js-line", "js-fill"):
                self.expect_count(f"#curves .subplot.{panel} path.{shape}[d*=L]", count)
        self.assertEqual(self.texts("#outliers"), [""])
        self.assertRegex(self.menu("run").first_selected_option.text, r"^mxfp4-\d, .* \+4.00%")

        self.menu("subjects").select_by_visible_text("runs")
        self.expect_count("#curves .legendtext", 21)
        self.expect_count("#curves path.js-fill", 0)
        self.menu("reference").select_by_visible_text("the reference")
        self.expect_count("#curves .subplot.x3y3 path.js-line", 20)

    def test_a_faulty_run_opens_first_and_does_not_flatten_the_rest(self):
        self.write_study()
        folder = self.folder / "study/delayed-1"
        amend(folder, {step: {"loss": 400} for step in range(150, 301)})
        lines = [json.loads(line) for line in (folder / "fp8.jsonl").read_text().splitlines()]
        fault = STUDY_TENSORS[4]
        ruined = {"snr_db": 0, "underflowed": 1}
        write_lines(
            folder / "fp8.jsonl", (s | ruined if s["tensor"] == fault else s for s in lines)
        )
        self.open("study")

        self.expect_texts("#outliers", ["Off the scale: delayed."])
        self.assertTrue(5 < self.top_of("yaxis") < 7)
        self.assertTrue(0.04 < self.top_of("yaxis3") < 0.06)
        self.browser.find_element(By.ID, "log-loss").click()
        self.expect(lambda: 5 < 10 ** self.top_of("yaxis") < 7, True)
        self.browser.find_element(By.ID, "fit-outliers").click()
        self.expect(lambda: 10 ** self.top_of("yaxis") >= 400, True)

        self.assertRegex(self.menu("run").first_selected_option.text, "^delayed-1,")
        self.assertEqual(self.texts("#worst td")[:4], [fault, "e4m3", "0.0", "100.000%"])
        self.assertEqual(self.menu("amax-tensor").first_selected_option.text, fault)
        self.expect_texts("#heat .annotation-text", ["SNR", "Underflow", "Saturation"])
        self.expect_count("#heat .hm image", 3)
        # Only one step in 50 has a record, and one row in 12 is ruined.
        for pixels, dark in zip(self.script(PIXELS), (1 / 12, 1 / 12, 0), strict=True):
            self.assertGreater(pixels["painted"], 0.99)
            self.assertAlmostEqual(pixels["dark"], dark, delta=0.02)

        row = self.browser.find_elements(By.CSS_SELECTOR, "#worst td:first-child")[1]
        row.click()
        self.assertEqual(self.menu("amax-tensor").first_selected_option.text, STUDY_TENSORS[0])
        self.menu("heat-role").select_by_visible_text("weight")
        self.expect_count("#heat .ytick", 4)
        self.expect(lambda: fault in self.hover_over_heat(share_from_top=3 / 8), True)
        webdriver.ActionChains(self.browser).click().perform()
        self.expect(lambda: self.menu("amax-tensor").first_selected_option.text, fault)
        self.menu("run").select_by_index(1)
        self.expect(lambda: self.texts("#amax .legendtext")[0], "limit (e2m1)")

    def test_all_the_seeds_of_one_bad_group_are_outliers(self):
        for lr, loss in enumerate((1, 1.001, 1.002, 1.2)):
            for seed in range(3):
                self.write_run(f"{lr}-{seed}", [3, 2 * loss], lr=lr, seed=seed)
        self.open(".", "--last=1")
        self.expect_texts("#outliers", ["Off the scale: fp32 lr=3."])
        self.assertTrue(0.002 < self.top_of("yaxis2") < 0.003)

    def test_names_are_drawn_as_text_and_old_files_have_fewer_panels(self):
        name = "<b>x<br>%{y}&amp;"
        write_lines(self.write_run(name, [3, None, 1]) / "fp8.jsonl", [stats(1, name, amax=None)])
        self.write_run("new", [], steps=3, lr=1)
        self.open(name, "new")
        self.expect_texts("#curves .legendtext", [name])
        self.expect_texts("#curves .annotation-text", ["Training loss"])
        self.expect_texts("#heat .ytick text", [f"{name}\N{NO-BREAK SPACE}"])
        self.expect_texts("#heat .annotation-text", ["Underflow", "Saturation"])

    def test_a_run_without_steps_has_an_empty_page(self):
        self.write_run("new", [], steps=3)
        self.open("new")
        self.expect_texts("h2", ["Runs", "Curves", "Tensors"])
        self.expect_count("#curves .main-svg path.js-line", 0)


if __name__ == "__main__":
    unittest.main()
