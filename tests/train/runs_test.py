"""The training binary as a process: its record, replays, the files of earlier runs, and signals."""

import gzip
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

TRAIN = Path("tools/train/train").absolute()
PLAN = Path("tools/plan/plan").absolute()
FIXTURES = Path("tests/train/parity").absolute()
MODEL = f"--model={FIXTURES}/even/config.json"
SIZES = ["--seq_len=8", "--microbatch_size=1", "--global_batch=2"]
QUICK = [MODEL, "--data=text.txt", *SIZES]
SAVING = [*QUICK, "--out=a", "--checkpoint_every=2", "--resume"]


class Runs(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(dir=os.environ["TEST_TMPDIR"]))
        shutil.copy(FIXTURES / "text.txt", self.folder)

    def train(self, *flags, code=0, program=TRAIN):
        """Returns all that the run printed."""
        result = subprocess.run([program, *flags], cwd=self.folder, capture_output=True)
        output = (result.stdout + result.stderr).decode()
        self.assertEqual(result.returncode, code, output)
        return output

    def write(self, name, value):
        (self.folder / name).write_text(json.dumps(value))

    def record(self, run):
        return json.loads((self.folder / run / "run.json").read_text())

    def metrics(self, run):
        lines = (self.folder / run / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def losses(self, run):
        return [line["loss"] for line in self.metrics(run)]


class FineTuning(Runs):
    def setUp(self):
        super().setUp()
        self.flags = [f"--model={FIXTURES}/qwen2", f"--data={FIXTURES}/chat", *SIZES]
        self.flags += ["--lora_rank=2", "--lora_alpha=6", "--out=a", "--export"]

    def test_a_checkpoint_needs_only_its_folder_and_its_step(self):
        saving = ["--checkpoint_every=2", "--eval_every=2", f"--val_data={FIXTURES}/chat"]
        self.train(*self.flags, *saving, "--epochs=0.3", "--ranks=4", "--replicas=2", "--lr=0.03")
        before = (self.record("a"), self.metrics("a"))
        said = self.train("--out=a", "--checkpoint=2", "--eval_only", "--ranks=1")
        self.assertIn(f"loss {self.metrics('a')[1]['val_loss']:.6f}  perplexity", said)
        self.assertFalse((self.folder / "a/exports").exists())
        self.train("--out=a", "--checkpoint=4", "--export")
        for name in ("adapter/adapter_model.safetensors", "model/model.safetensors"):
            exported = self.folder / "a/exports/step-00000004" / name
            self.assertEqual(exported.read_bytes(), (self.folder / "a" / name).read_bytes())
        self.assertEqual((self.record("a"), self.metrics("a")), before)
        self.assertIn("--eval_only or --export", self.train("--out=a", "--checkpoint=2", code=1))

    def test_a_replay_takes_the_epochs_unless_it_is_given_steps(self):
        self.train(*self.flags, "--epochs=0.25")
        self.train("--config=a", "--out=b")
        self.assertEqual(self.losses("b"), self.losses("a"))
        self.train("--config=a", "--out=c", "--steps=2")
        self.assertEqual(self.losses("c"), self.losses("a")[:2])
        self.assertIn("not both", self.train(*self.flags, "--epochs=1", "--steps=1", code=1))

    def test_an_earlier_adapter_moves_aside_unless_it_is_the_input(self):
        self.train(*self.flags, "--steps=1")
        self.train(*self.flags, "--steps=1")
        self.assertTrue((self.folder / "a/earlier/adapter/adapter_config.json").exists())
        inputs = [flag for flag in self.flags if "lora" not in flag]
        said = self.train(*inputs, "--adapter=a/adapter", "--steps=1")
        self.assertIn("moved an earlier adapter to a/adapter.earlier", said)
        self.assertIn("exported to its own --adapter", self.train("--config=a", code=1))

    def test_a_forgotten_flag_neither_changes_the_model_nor_removes_checkpoints(self):
        kept = ["--checkpoint_every=1", "--keep_checkpoints=0"]
        self.train(*self.flags, *kept, "--steps=4")
        for forgotten, reason in [
            ("--lora_alpha", "trained with --lora_alpha=6, and not 2"),
            ("--lora", "pass its --lora flags"),
            ("--keep", "had --keep_checkpoints=0"),
        ]:
            rest = [flag for flag in self.flags + kept if not flag.startswith(forgotten)]
            self.assertIn(reason, self.train(*rest, "--steps=5", "--resume", code=1))
        self.assertEqual(len(list((self.folder / "a/checkpoints").iterdir())), 4)
        self.assertIn("--checkpoint=STEP", self.train("--out=a", "--eval_only", code=1))

    def test_an_export_never_replaces_the_base_of_its_adapters(self):
        self.train(*self.flags, "--steps=1")
        said = self.train(*self.flags, "--model=a/model", "--steps=1", code=1)
        self.assertIn("which the adapters need as their base", said)

    def test_a_replay_may_swap_its_adapters_or_do_without(self):
        self.train(*self.flags, "--steps=1")
        said = self.train("--config=a", "--eval_only", "--adapter=a/adapter")
        self.assertRegex(said, "(?s)LoRA: rank 2 and alpha 6.*--config brings no trained weights")
        self.assertNotIn("LoRA", self.train("--config=a", "--out=b", "--lora_rank=0"))

    def test_compare_leaves_out_steps_with_nothing_to_count(self):
        self.train(*self.flags, "--shuffle=false", "--steps=3")
        first, empty, last = self.losses("a")
        report = subprocess.check_output(
            [sys.executable, "-B", "-m", "compare", "--no_html", "--json", self.folder / "a"],
            env={"PYTHONPATH": "tools"},
        )
        self.assertEqual(empty, 0)
        self.assertAlmostEqual(json.loads(report)["runs"][0]["final_loss"], (first + last) / 2)

    def test_a_model_of_bytes_continues_the_prompt(self):
        said = self.train(*QUICK, "--eval_only", "--prompt=-once upon")
        self.assertIn("Sample:\n-once upon", said)
        self.assertIn("beyond the model's vocabulary", self.train(*QUICK, "--prompt=é", code=1))


class Study(Runs):
    def test_a_weight_that_underflows_wholly_is_the_first_of_the_worst_tensors(self):
        fault = {"match": "1.mlp.up_proj", "recipe": "delayed", "weight": {"margin": 32}}
        for name, rules in (("sound", []), ("with_fault", [fault])):
            self.write("recipe.json", {"recipe": "nvfp4", "layers": rules})
            self.train(
                *QUICK,
                "--steps=4",
                "--fp8_config=recipe.json",
                "--fp8_stats",
                f"--out=study/{name}",
            )
        text = subprocess.check_output(
            [sys.executable, "-B", "-m", "compare", "--no_html", self.folder / "study"],
            env={"PYTHONPATH": "tools"},
            text=True,
        )
        rows = re.findall(
            r"^  (model\S+) +(\S+) +(\S+)", text.split("Worst tensors")[1], re.MULTILINE
        )
        self.assertEqual(rows[0], ("model.layers.1.mlp.up_proj.weight", "0.0", "100.000%"))
        self.assertGreater(float(rows[1][1]), 10)


class Record(Runs):
    def test_it_has_the_version_and_the_flags_that_were_given(self):
        self.train(*QUICK, "--steps", "1", "--noshuffle", "--seed=0", "--out=a")
        record = self.record("a")
        self.assertEqual(self.train("--version"), f"shard8 {record['version']}\n")
        self.assertRegex(record["version"], r"^\d+\.\d+\.\d+$")
        names = "model data seq_len microbatch_size global_batch steps shuffle seed out"
        self.assertEqual(set(record["given"]), set(names.split()))
        self.assertEqual(record["given"]["shuffle"], "false")

    def test_it_lists_the_phases_that_led_to_its_steps(self):
        self.train(*SAVING, "--steps=2")
        self.train(*SAVING, "--steps=3", "--precision=fp32", "--checkpoint_every=0")  # Is dropped.
        self.train(*SAVING, "--steps=4", "--precision=bf16")
        self.train(*SAVING, "--steps=4", "--export")  # Trains nothing.
        record = self.record("a")
        phases = [(p["first_step"], p["options"]["precision"]) for p in record["phases"]]
        self.assertEqual(phases, [(1, "fp8"), (3, "bf16"), (5, "fp8")])
        self.assertEqual(record["options"]["precision"], "bf16")
        self.assertEqual(record["products"]["model.layers.0.mlp.up_proj"], "bf16")

    def test_options_passed_back_as_flags_do_not_override_the_fp8_config(self):
        self.write("fp8.json", {"grad_output": {"margin": 20, "history": 2}})
        self.train(*QUICK, "--steps=4", "--fp8_config=fp8.json", "--out=a")
        options = self.record("a")["options"] | {"out": "b"}
        self.train(
            *(f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in options.items())
        )
        self.assertEqual(self.record("b")["fp8"], self.record("a")["fp8"])
        self.assertEqual(self.losses("b"), self.losses("a"))

    def test_idle_ranks_are_noted_with_the_batch_that_uses_them(self):
        note = "2 of the 4 ranks will idle in every step; --global_batch=4 uses them all"
        self.assertIn(note, self.train(*QUICK, "--steps=1", "--ranks=4"))
        self.assertNotIn("idle", self.train(*QUICK, "--steps=1"))
        plan = ["--device=cuda", "--ranks=64"]
        self.assertIn("--global_batch=512", self.train(*plan, program=PLAN))
        self.assertIn("62 of", json.loads(self.train(*plan, "--json", program=PLAN))["note"])


class Replay(Runs):
    def test_it_gives_the_same_losses_without_the_fp8_config_file(self):
        rule = {"match": "down_proj", "recipe": "blockwise"}
        self.write("fp8.json", {"input": {"margin": 3}, "history": 2, "layers": [rule]})
        self.train(*QUICK, "--steps=4", "--fp8_config=fp8.json", "--lr=0.0123456789", "--out=a")
        (self.folder / "fp8.json").unlink()
        self.assertNotIn("flag.cc", self.train("--config=a/run.json"))  # Abseil logs nothing.
        (replay,) = (self.folder / "runs").iterdir()
        self.assertEqual(self.losses(replay), self.losses("a"))
        self.assertEqual(self.record(replay)["given"], {"config": "a/run.json"})

    def test_flags_override_it_as_they_would_the_original_command(self):
        original = [*QUICK, "--steps=3", "--lr=0.01", "--fp8_margin=1", "--fp8_stats"]
        self.train(*original, "--out=a")
        for flag in ["--lr=0.001", "--steps=2", "--fp8_margin=0", "--fp8_recipe=mxfp8"]:
            with self.subTest(flag):
                self.train("--config=a/run.json", flag, "--out=b")
                self.train(*original, flag, "--out=c")
                self.assertEqual(self.losses("b"), self.losses("c"))
                self.assertEqual(self.record("b")["fp8"], self.record("c")["fp8"])
        self.train("--precision=bf16", "--config=a", "--out=b")
        self.assertIsNone(self.record("b")["fp8"])

    def test_a_pipeline_reduces_as_often_as_the_recorded_one(self):
        def reductions(*flags):
            self.train(*flags, "--trace", "--out=traced")
            return (self.folder / "traced/trace.json").read_text().count('"reduce layers.0"')

        piped = [*QUICK, "--global_batch=4", "--steps=1", "--ranks=4", "--pipeline_ranks=2"]
        self.train(*piped, "--out=a")
        self.train(*piped, "--reduce=every_microbatch", "--out=b")
        self.assertEqual(self.record("a")["options"]["reduce"], "")  # As in every older record.
        once = reductions("--config=a")
        self.assertGreater(once, 0)
        self.assertEqual(reductions("--config=b"), 2 * once)

    def test_a_run_with_cudnn_replays_on_a_cpu(self):
        self.train(*QUICK, "--steps=1", "--out=a")
        record = self.record("a")
        for start in (record, *record["phases"]):
            start["attention"] = "cudnn"
            start["options"] |= {"device": "cuda", "attention": "cudnn"}
        self.write("gpu.json", record)
        self.train("--config=gpu.json", "--device=cpu", "--out=b")
        self.assertEqual(self.losses("b"), self.losses("a"))

    def test_it_follows_every_phase(self):
        self.train(*SAVING, "--steps=2")
        self.train(*SAVING, "--steps=4")
        self.train(*SAVING, "--steps=6", "--precision=bf16", "--lr=0.01", "--ranks=1")
        self.train("--config=a/run.json", "--out=b")
        self.assertEqual(self.losses("b"), self.losses("a"))
        self.assertEqual([phase["first_step"] for phase in self.record("b")["phases"]], [1, 5])
        self.train("--config=a/run.json", "--out=c", "--steps=3")
        self.assertEqual(self.losses("c"), self.losses("a")[:3])
        self.train("--config=a/run.json", "--out=c", "--resume")
        self.assertEqual(self.losses("c"), self.losses("a"))

    def test_a_phase_that_trained_nothing_is_passed_over(self):
        self.train(*SAVING, "--steps=2")
        self.train(*SAVING, "--steps=2", "--lr=0.5", "--export")
        self.train("--config=a/run.json", "--out=a", "--resume", "--steps=3")
        self.assertEqual(self.metrics("a")[2]["lr"], 0.001)

    def test_a_run_that_replaced_its_own_model_needs_the_earlier_one(self):
        self.train(*QUICK, "--steps=1", "--out=a", "--export")
        self.train(*QUICK, "--steps=2", "--out=a", "--export", "--model=a/model")
        self.assertIn("a/model.earlier", self.train("--config=a/run.json", code=1))
        self.train("--config=a/run.json", "--model=a/model.earlier", "--out=b")
        self.assertEqual(self.losses("b"), self.losses("a"))

    def test_a_record_without_phases_had_no_cap(self):
        self.train(*QUICK, "--steps=2", "--out=a")
        old = {k: v for k, v in self.record("a").items() if k not in ("version", "given", "phases")}
        for role in ("input", "weight", "grad_output"):
            del old["fp8"][role]["max_headroom"]
        self.write("old.json", old)
        self.train("--config=old.json", "--out=b")
        self.assertEqual(self.losses("b"), self.losses("a"))
        self.assertIsNone(self.record("b")["fp8"]["input"]["max_headroom"])

        (phase,) = self.record("b")["phases"]
        resumed = {"first_step": 1, "fp8": old["fp8"], "data": old["data"]}
        resumed["options"] = old["options"] | {"resume": True}
        self.write("old.json", old | {"phases": [resumed, phase | {"first_step": 2}]})
        self.assertIn("only the flags of its run's latest", self.train("--config=old.json"))

    def test_changed_inputs_and_bad_records_are_refused(self):
        shutil.copy(FIXTURES / "even/config.json", self.folder)
        self.train(*QUICK, "--model=config.json", "--steps=1", "--out=a")
        (phase,) = self.record("a")["phases"]
        for change, reason in [
            ({"format_version": 2}, "newer"),
            ({"phases": [3]}, "is not a run's run.json"),
            ({"phases": [phase | {"first_step": 9}]}, "steps from 9 on"),
            ({"phases": [phase | {"options": {"flagfile": "x"}}]}, 'no option "flagfile"'),
            ({"phases": [phase | {"options": {"steps": "many"}}]}, "steps"),
            ({"phases": [phase | {"fp8": {"custom": "mine"}}]}, 'custom recipe "mine"'),
        ]:
            self.write("bad.json", self.record("a") | change)
            self.assertIn(reason, self.train("--config=bad.json", code=1))
        (self.folder / "text.txt").write_text("another text, long enough")
        self.assertIn("text.txt has changed", self.train("--config=a/run.json", code=1))
        self.write("config.json", self.record("a")["model"] | {"rms_norm_eps": 0.5})
        replay = ["--config=a/run.json", "--data=text.txt"]
        self.assertIn("config.json has changed", self.train(*replay, code=1))
        self.train(*replay, "--model=config.json")


class Folder(Runs):
    def test_a_resume_without_the_data_is_refused(self):
        self.train(*SAVING, "--steps=2", "--lr=0.01")
        without = [flag for flag in SAVING if not flag.startswith("--data")]
        self.write("config.json", self.record("a")["model"] | {"vocab_size": 256})
        wide = ["--model=config.json", "--out=b"]  # The built-in text needs all bytes.
        self.train(*SAVING, *wide, "--steps=2")
        self.assertIn("--data='text.txt'", self.train(*without, *wide, "--steps=8", code=1))
        self.assertEqual(os.listdir(self.folder / "b/checkpoints"), ["step-00000002"])
        self.assertIn("the saved run was given --lr,", self.train(*SAVING, "--steps=3"))

    def test_an_earlier_export_moves_aside(self):
        for out, again in [("a", ["--resume", "--checkpoint_every=2"]), ("b", [])]:
            self.train(*QUICK, *again, f"--out={out}", "--steps=2", "--export")
            self.train(*QUICK, *again, f"--out={out}", "--steps=4")
            self.assertFalse((self.folder / out / "model").exists())
            self.assertTrue((self.folder / out / "earlier/model/model.safetensors").exists())

    def test_a_resume_at_the_last_step_evaluates_and_keeps_the_export(self):
        self.train(*SAVING, "--steps=2", "--export")
        self.assertIn("val_loss", self.train(*SAVING, "--steps=2", "--val_data=text.txt"))
        self.train(*QUICK, "--steps=2", "--val_data=text.txt", "--out=b")
        self.assertEqual(len(self.metrics("a")), 2)
        self.assertEqual(self.metrics("a")[1]["val_loss"], self.metrics("b")[1]["val_loss"])
        self.assertEqual(self.record("a")["val_data"], self.record("b")["val_data"])
        self.assertTrue((self.folder / "a/model").exists())

    def test_a_dangling_link_for_the_checkpoints_fails_at_the_start(self):
        (self.folder / "a").mkdir()
        (self.folder / "a/checkpoints").symlink_to("absent")
        self.assertIn("a/checkpoints is no folder", self.train(*QUICK, "--out=a", code=1))
        self.assertEqual(os.listdir(self.folder / "a"), ["checkpoints"])


class Data(Runs):
    def test_what_is_not_prose_in_utf8_gets_a_warning(self):
        text = (self.folder / "text.txt").read_text()
        for contents, warning in [
            (gzip.compress(text.encode()), "is not UTF-8 text"),
            (text.encode("utf-16"), "is not UTF-8 text"),
            (text.encode("utf-16-le"), "is not UTF-8 text"),
            (json.dumps({"text": text}).encode() + b"\n{}\n", "holds JSON"),
            (json.dumps([{"text": text}], indent=1).encode(), "holds JSON"),
            (("[1] {" + "\N{EURO SIGN}" * 400_000).encode(), None),
        ]:
            (self.folder / "data").write_bytes(contents)
            output = self.train(*SIZES, "--data=data", "--steps=1")
            expected = [f"Warning: data {warning}, and its bytes are used as they are"]
            warnings = [line for line in output.splitlines() if line.startswith("Warning")]
            self.assertEqual(warnings, expected if warning else [])

    def test_a_folder_means_its_shards(self):
        (self.folder / "t[0]").mkdir()
        for i in range(2):
            tokens = struct.pack("<256i20H", 20240520, 1, 20, *[0] * 253, *range(i, i + 20))
            (self.folder / f"t[0]/{i}.bin").write_bytes(tokens)
        self.train(*QUICK, "--steps=1", "--data=t[0]", "--out=a")
        self.train(*QUICK, "--steps=1", "--data=t?0?/*.bin", "--out=b")
        self.assertEqual(self.record("a")["data"], self.record("b")["data"])
        self.assertEqual(self.record("a")["data"]["tokens"], 40)


class Signals(Runs):
    def start(self, *flags, program=TRAIN, hangup=signal.SIG_DFL):
        shutil.rmtree(self.folder / "a", ignore_errors=True)
        process = subprocess.Popen(
            [program, *QUICK, "--steps=100000000", "--out=a", *flags],
            cwd=self.folder,
            stdout=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, hangup),
        )
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        self.await_steps(process)
        return process

    def await_steps(self, process):
        metrics = self.folder / "a/metrics.jsonl"

        def size():
            return metrics.stat().st_size if metrics.exists() else 0

        enough = size() + 1000
        while size() < enough:
            self.assertIsNone(process.poll())
            time.sleep(0.01)

    def test_a_hangup_saves_and_stops_unless_it_was_ignored(self):
        for program in (TRAIN, f"{TRAIN}_mpi"):
            process = self.start(program=program)
            process.send_signal(signal.SIGHUP)
            self.assertEqual(process.wait(60), 75)
            self.assertTrue(list(self.folder.glob("a/checkpoints/*/manifest.json")))

            process = self.start(program=program, hangup=signal.SIG_IGN)
            process.send_signal(signal.SIGHUP)
            self.await_steps(process)
            process.terminate()
            self.assertEqual(process.wait(60), 75)

    def test_a_run_goes_on_after_a_suspension_longer_than_the_timeout(self):
        # One rank waits for the other's microbatch, which outlasts a time slice of the scheduler.
        sizes = ["--seq_len=256", "--microbatch_size=16", "--global_batch=16"]
        process = self.start("--timeout=2s", *sizes)
        process.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        process.send_signal(signal.SIGCONT)
        self.await_steps(process)

    def test_a_run_with_no_launcher_loads_no_mpi(self):
        libraries = Path(f"/proc/{self.start().pid}/maps").read_text()
        self.assertIn("libabsl_status", libraries)
        self.assertNotRegex(libraries, "libmpi|libucs")


class HelpTest(unittest.TestCase):
    def help_of(self, tool):
        return subprocess.run([tool, "--help"], capture_output=True, text=True, check=True).stdout

    def test_an_example_and_flagfile_come_before_the_groups(self):
        text = self.help_of(TRAIN)
        marks = ["  train --data=", "--flagfile", "\nModel and data:\n  --model=", "\nOptimizer:\n"]
        self.assertEqual(sorted(marks, key=text.index), marks)

    def test_each_tool_shows_only_its_own_flags(self):
        train, plan = (
            set(re.findall(r"^  --(\w+)=", self.help_of(t), re.M)) for t in (TRAIN, PLAN)
        )
        self.assertEqual(plan - train, {"json", "mpi", "device_memory"})
        self.assertLessEqual({"lr", "data", "out", "timeout"}, train - plan)
        self.assertLessEqual({"model", "ranks", "recompute"}, plan)

    def test_flags_come_from_a_flagfile_and_plan_takes_those_it_does_not_show(self):
        with tempfile.NamedTemporaryFile("w") as flags:
            print("--ranks=4\n--lr=0.5", file=flags, flush=True)
            plans = [
                subprocess.check_output([PLAN, flag])
                for flag in (f"--flagfile={flags.name}", "--ranks=4", "--ranks=2")
            ]
        self.assertEqual(plans[0], plans[1])
        self.assertNotEqual(plans[0], plans[2])


if __name__ == "__main__":
    unittest.main()
