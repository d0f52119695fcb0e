"""The hardware check's script, in an archive whose programs are simulated or mocks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

HERE = Path.cwd()
FIXTURES = HERE / "tests/train/parity"
STAGES = [
    "contracts",
    "kernels",
    "training",
    "benchmarks",
    "pytorch",
    "7b",
    "parity",
    "suites",
    "borrowing",
    "nccl",
    "memcheck",
    "racecheck",
]
# Under the wheels' own folders. No real library has these names.
WHEELS = {"cu13": "libmockblas.so.13", "nccl": "libmockccl.so.2"}
# The signal arrives once the stage's process exists, but before its caller knows of it.
SIGNAL_AT_THE_START = """
import os, pathlib, signal, subprocess, sys
from tools.gpu_check import process, stages

def start(*words, popen=subprocess.Popen, **options):
    child = popen(*words, **options)
    pathlib.Path(sys.argv[1]).write_text(str(child.pid))
    signal.raise_signal(signal.SIGTERM)
    return child

signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
subprocess.Popen = start
process.run(stages.Command(["sleep", "30"], dict(os.environ)), pathlib.Path(), 30)
"""
LOG_CALL = 'echo "${0##*/} $* share=${SHARD8_TEST_SHARE_GPU:-0}" >>"$CALLS"'
LEARNS = [{"loss": 5, "tokens_per_s": 10}, {"loss": 2, "tokens_per_s": 30}]


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(prefix="a b ", dir=os.environ["TEST_TMPDIR"]))
        self.root = self.folder / "gpu_check"
        shutil.copytree(HERE / "tools/gpu_check", self.root / "python/gpu_check")
        shutil.copy(HERE / "tools/gpu_check/run.sh", self.root / "run")
        (self.root / "nvidia_libraries.txt").write_text("\n".join([*WHEELS.values(), "libm.so.6"]))
        self.site = self.folder / "site-packages"
        for wheel, library in {**WHEELS, "cudnn": "libunused.so"}.items():
            self.write(self.site / "nvidia" / wheel / "lib" / library, "")
        tools = self.folder / "tools"
        tools.mkdir()
        (tools / "python3").symlink_to(sys.executable)
        for name in ("bash", "dirname", "realpath", "sleep", "mkdir"):
            (tools / name).symlink_to(shutil.which(name))
        self.env = {
            "PATH": str(tools),
            "PYTHONPATH": str(self.site),
            "CUDA_HOME": str(self.folder / "toolkit"),
            "TMPDIR": str(self.folder),
            "TEST_TMPDIR": str(self.folder),
            "CALLS": str(self.folder / "calls"),
        }

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def program(self, name, body=""):
        self.write(self.root / "bin" / name, f"#!/usr/bin/env bash\n{LOG_CALL}\n{body}\n")

    def check(self, *arguments, code=0):
        done = subprocess.run(
            [self.root / "run", *arguments],
            cwd=self.folder,
            env=self.env,
            text=True,
            capture_output=True,
        )
        self.assertEqual(done.returncode, code, done.stdout + done.stderr)
        return done.stdout + done.stderr

    def report(self):
        return json.loads((self.folder / "gpu_check.json").read_text())

    def results(self):
        return {name: stage["result"] for name, stage in self.report()["stages"].items()}

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()


class OnTheSimulator(Case):
    def test_the_first_stages_pass_and_give_their_figures(self):
        self.program("gpu_tests", f'exec "{HERE}/tests/cuda/cuda_on_sim" "$@"')
        self.program("gpu_benchmarks", f'exec "{HERE}/tests/gpu_check/gpu_benchmarks" "$@"')
        small = "--seq_len=16 --microbatch_size=2 --global_batch=4 --steps=12 --lr=0.02"
        inputs = f'"--model={FIXTURES}/even" "--data={FIXTURES}/text.txt"'
        self.program("train", f'exec "{HERE}/tests/gpu_check/train" "$@" {inputs} {small}')
        output = self.check("pytorch", "contracts", "training", "kernels", "7b")
        self.assertIn("these passed: contracts, kernels, training, benchmarks, 7b\n", output)
        self.assertIn("H100 target 0.80", output)
        report = self.report()
        self.assertEqual([gpu["name"] for gpu in report["gpus"]], ["Simulated GPU (sm_90)"])
        self.assertRegex(report["versions"]["nccl"], r"^2\.\d+\.\d+$")
        stages = report["stages"]
        self.assertIn("All tests passed", stages["contracts"]["output"])
        self.assertEqual(stages["training"]["figures"]["steps"], 12)
        self.assertGreater(stages["benchmarks"]["figures"]["llama_fp8_tokens_per_s"], 0)
        self.assertEqual(stages["benchmarks"]["figures"]["llama"]["config"]["hidden_size"], 32)
        for mode in ("narrow", "offload"):
            self.assertGreater(stages["7b"]["figures"][f"7b_{mode}_tokens_per_s"], 0)
        self.assertIn("has no PyTorch", stages["pytorch"]["reason"])


class WithMocks(Case):
    def setUp(self):
        super().setUp()
        self.program("gpu_tests")
        self.mock_gpus(1)
        self.mock_training(LEARNS)

    def mock_gpus(self, count):
        facts = json.dumps({"gpus": [{}] * count, "versions": {}, "llama_bf16_tokens_per_s": 6})
        self.program(
            "gpu_benchmarks",
            f"""file=${{*: -1}}; echo '{facts}' >"${{file#*=}}"; echo "path=$LD_LIBRARY_PATH" """,
        )

    def mock_training(self, steps):
        lines = "".join(json.dumps(step) + "\n" for step in steps)
        self.program(
            "train", f"""mkdir "${{2#*=}}"; printf '{lines}' >"${{2#*=}}/metrics.jsonl" """
        )

    def test_stages_are_listed_and_bad_arguments_are_refused(self):
        self.assertEqual([line.split()[0] for line in self.check("--list").splitlines()], STAGES)
        self.assertIn('no stage "kernel"; choose from contracts,', self.check("kernel", code=2))
        for minutes in ("0", "nan", "1e9"):
            self.assertIn("--minutes must be", self.check(f"--minutes={minutes}", code=2))
        self.assertIn("nowhere/report", self.check("--report=nowhere/report", code=1))
        self.assertFalse((self.folder / "calls").exists())

    def test_libraries_are_found_in_wheels_unless_the_toolkit_or_the_caller_has_them(self):
        blas, ccl = (self.site / "nvidia" / wheel / "lib" for wheel in WHEELS)
        self.assertIn(f"path={self.root}/lib:{blas}:{ccl}\n", self.check("contracts"))
        toolkit = self.folder / "toolkit/lib64"
        self.write(toolkit / WHEELS["cu13"], "")
        self.write(self.folder / "mine" / WHEELS["nccl"], "")
        self.env["LD_LIBRARY_PATH"] = "mine"
        expected = f"path={self.root}/lib:{self.folder}/mine:{toolkit}\n"
        self.assertIn(expected, self.check("contracts"))

    def test_a_missing_library_is_named(self):
        shutil.rmtree(self.site / "nvidia/nccl")
        self.assertIn("nothing was checked: cannot find libmockccl.so.2 in", self.check(code=77))
        self.assertIn("libmockccl.so.2", self.report()["verdict"])

    def test_with_no_gpu_nothing_runs(self):
        self.program("gpu_benchmarks", "echo no GPU was found >&2; exit 77")
        self.assertIn("SKIPPED, nothing was checked: no GPU was found", self.check(code=77))
        self.assertEqual(len(self.calls()), 1)

    def test_a_crash_of_the_probe_is_a_failure(self):
        self.program("gpu_benchmarks", "kill -SEGV $$")
        self.assertIn("FAILED: bin/gpu_benchmarks --probe: ended by signal 11", self.check(code=1))

    def test_a_command_can_be_run_with_the_libraries(self):
        self.program("gpu_tests", 'echo "$1 $LD_LIBRARY_PATH"; exit 5')
        self.assertRegex(self.check("--exec", "bin/gpu_tests", "--list", code=5), "^--list .*/nccl")

    def test_an_error_in_pytorch_is_no_failure_of_ours(self):
        self.write(self.site / "torch.py", "raise MemoryError('too large')")
        self.assertIn("MemoryError: too large", self.check("pytorch"))
        self.assertEqual(self.results()["pytorch"], "skipped")

    def test_one_gpu_repeats_nothing_and_does_not_pass_nccl(self):
        output = self.check()
        self.assertIn("NCCL between GPUs was not checked", output)
        self.assertNotIn("PASSED", output)
        programs = [call.split()[0].removeprefix("gpu_") for call in self.calls()]
        self.assertEqual(
            programs, ["benchmarks", *["tests"] * 2, "train", *["benchmarks"] * 2, *["tests"] * 3]
        )
        self.assertEqual(len(set(self.calls())), len(self.calls()))
        self.assertEqual(self.results()["nccl"], "skipped")
        self.assertEqual(self.report()["stages"]["training"]["figures"]["tokens_per_s"], 20)
        self.check("nccl", code=77)

    def test_it_passes_only_if_every_stage_ran(self):
        self.mock_gpus(2)
        self.write(self.folder / "toolkit/bin/compute-sanitizer", f"#!/bin/sh\n{LOG_CALL}\n")
        self.write(
            self.root / "python/gpu_check/peer.py",
            "import json, sys\nours = json.loads(sys.argv[1])['llama_bf16_tokens_per_s']\n"
            "print(json.dumps({'ratio': ours / 3}), file=open(sys.argv[2], 'w'))",
        )
        output = self.check()
        self.assertIn("PASSED", output)
        self.assertNotIn("not checked", output)
        self.assertEqual(self.results(), dict.fromkeys(STAGES, "passed"))
        self.assertEqual(self.report()["stages"]["pytorch"]["figures"], {"ratio": 2})
        nccl, memcheck, racecheck = self.calls()[-3:]
        self.assertRegex(nccl, "^gpu_tests .* share=0$")
        self.assertRegex(memcheck, "--tool=memcheck --error-exitcode=1 .*gpu_tests .*#matmul_test")
        self.assertIn("--tool=racecheck", racecheck)

    def test_it_goes_on_after_a_failure(self):
        self.program(
            "gpu_tests",
            r"""[[ ${*: -1} != '[#contracts_test]'* ]] || { printf '"a\xff\n'; kill -SEGV $$; }""",
        )
        self.mock_training([LEARNS[0], {"loss": None, "tokens_per_s": 1}])
        output = self.check(code=1)
        self.assertIn("FAILED: contracts, training\n", output)
        self.assertIn("ended by signal 11", output)
        self.assertIn("the loss went from 5 to nan", output)
        self.assertEqual(self.results()["suites"], "passed")
        self.assertEqual(self.report()["stages"]["contracts"]["output"], '"a\ufffd\n')

    def hang(self):
        self.program("gpu_tests", 'echo "0.1 s: a case"; sleep 99 & echo $! >"$CALLS.pid"; wait')

    def assert_no_process_is_left(self):
        stat = Path("/proc", (self.folder / "calls.pid").read_text().strip(), "stat")
        for _ in range(500):
            try:
                if stat.read_text().split()[2] == "Z":
                    return
            except OSError:
                return
            time.sleep(0.02)
        self.fail("the stage's process still runs")

    def test_a_hang_leaves_time_for_the_next_stage(self):
        self.hang()
        output = self.check("--minutes=0.1", "contracts", "training", "suites", code=3)
        self.assertIn("The last case that finished took 0.1 s: a case", output)
        self.assertIn("Out of time for contracts, suites.", output)
        results = self.results()
        self.assertEqual([results["contracts"], results["training"]], ["unfinished", "passed"])
        self.assert_no_process_is_left()

    def test_what_the_budget_does_not_reach_is_listed(self):
        self.assertIn(
            "Out of time for kernels.", self.check("--minutes=1e-9", "kernels", "nccl", code=3)
        )
        self.assertEqual(
            [self.results()[name] for name in ("kernels", "nccl")], ["not reached", "skipped"]
        )

    def test_a_fault_counts_though_the_stage_runs_out_of_time(self):
        self.program("gpu_tests", "echo first.cc:3: FAILED:; echo {1..99}$'\\n'; sleep 99")
        output = self.check("--minutes=0.04", "suites", code=1)
        self.assertIn("first.cc:3: FAILED:", output)
        self.assertIn("FAILED: suites", output)

    def test_an_interrupted_check_leaves_its_report_and_no_process(self):
        self.hang()
        command = [self.root / "run", "training", "suites"]
        with subprocess.Popen(command, cwd=self.folder, env=self.env) as check:
            pid = self.folder / "calls.pid"
            while check.poll() is None and not (pid.exists() and pid.read_text()):
                time.sleep(0.02)
            check.send_signal(signal.SIGTERM)
        self.assertEqual(check.returncode, 128 + signal.SIGTERM)
        results = self.results()
        self.assertEqual([results["training"], results["suites"]], ["passed", "unfinished"])
        self.assert_no_process_is_left()

    def test_a_signal_while_a_stage_starts_leaves_no_process(self):
        command = [sys.executable, "-B", "-c", SIGNAL_AT_THE_START, self.folder / "calls.pid"]
        self.assertEqual(subprocess.run(command, cwd=HERE).returncode, 7)
        self.assert_no_process_is_left()


if __name__ == "__main__":
    unittest.main()
