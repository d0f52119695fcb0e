"""Every flag of //tools/train that the release documents, with each value that it names."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

TRAIN = Path("tools/train/train").absolute()
FIXTURES = Path("tests/train/parity").absolute()
MODEL = str(FIXTURES / "even")
TEXT = str(FIXTURES / "text.txt")
QUICK = {
    "model": MODEL,
    "data": TEXT,
    "steps": 2,
    "seq_len": 8,
    "microbatch_size": 1,
    "global_batch": 4,
}

# The release's table in docs/training.md: each flag's default as run.json has it, and other values.
# A default of None depends on the machine or the time.
FLAGS = {
    "model": ("tiny", ["tiny", "small", f"{MODEL}/config.json", MODEL]),
    "data": ("", [TEXT]),
    "val_data": ("", [TEXT]),
    "out": (None, ["named"]),
    "device": ("cpu", ["cpu"]),
    "ranks": (2, [1, 3]),
    "threads": (None, [2]),
    "steps": (300, [1]),
    "seq_len": (128, [5]),
    "microbatch_size": (8, [2]),
    "global_batch": (16, [3]),
    "lr": (0.001, [3e-4]),
    "lr_schedule": ("constant", ["constant", "cosine"]),
    "warmup_steps": (0, [1]),
    "weight_decay": (0.1, [0]),
    "clip_norm": (1, [0]),
    "seed": (0, [1]),
    "shuffle": (True, [False]),
    "precision": ("fp8", ["fp32", "bf16", "fp8"]),
    "fp8_recipe": ("delayed", ["delayed", "current", "rowwise", "blockwise", "mxfp8"]),
    "fp8_history": (1024, [65536]),
    "fp8_margin": (0, [-32, 32]),
    "fp8_config": ("", ["fp8.json"]),
    "fp8_stats": (False, [True]),
    "replicas": (1, [2]),
    "reshard_after_forward": (True, [False]),
    "recompute": (False, [True]),
    "freeze": ("", [r"embed|layers\.[0-3]\."]),
    "reproducible": (False, [True]),
    "checkpoint_every": (0, [1]),
    "resume": (False, [True]),
    "export": (False, [True]),
    "pipeline_ranks": (1, [2]),
    "schedule": ("", ["gpipe", "1f1b", "interleaved", "zero_bubble", "schedule.csv"]),
    "timeout": ("5m", ["30s"]),
    "check_collectives": (False, [True]),
    "trace": (False, [True]),
}
NEEDS = {"schedule": {"pipeline_ranks": 2, "global_batch": 2}}
WRITES = {
    "fp8_stats": "fp8.jsonl",
    "checkpoint_every": "checkpoints/step-00000002/manifest.json",
    "export": "model/model.safetensors",
    "trace": "trace.json",
}
INPUTS = {
    "schedule.csv": "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n",
    # The example of the release's docs/fp8.md.
    "fp8.json": r"""{"recipe": "delayed", "history": 16, "stochastic_rounding": true,
        "grad_output": {"margin": 1}, "layers": [{"match": "layers\\.0\\.", "precision": "bf16"},
        {"match": "down_proj", "recipe": "blockwise"}]}""",
}


def as_flag(name, value):
    if isinstance(value, bool):
        return f"--{name}" if value else f"--{name}=false"
    return f"--{name}={value}"


class Flags(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(dir=os.environ["TEST_TMPDIR"]))
        for name, text in INPUTS.items():
            (self.folder / name).write_text(text)

    def run_train(self, options):
        command = [TRAIN, *(as_flag(*option) for option in options.items())]
        return subprocess.run(command, cwd=self.folder, capture_output=True)

    def train(self, options):
        """Returns the run's folder and the options that it recorded."""
        shutil.rmtree(self.folder / "runs", ignore_errors=True)
        result = self.run_train(options)
        self.assertEqual(result.returncode, 0, result.stderr)
        (record,) = self.folder.glob(options.get("out", "runs/*") + "/run.json")
        lines = (record.parent / "metrics.jsonl").read_text().splitlines()
        self.assertEqual(len(lines), options["steps"])
        self.assertGreater(json.loads(lines[-1])["loss"], 0)
        return record.parent, json.loads(record.read_text())["options"]

    def test_each_value_trains_and_is_recorded(self):
        for name, (_, values) in FLAGS.items():
            for value in values:
                with self.subTest(as_flag(name, value)):
                    options = QUICK | {"out": "runs/out"} | NEEDS.get(name, {}) | {name: value}
                    out, recorded = self.train(options)
                    self.assertEqual(recorded[name], value)
                    self.assertTrue((out / WRITES.get(name, "run.json")).exists())

    def test_the_defaults_stand(self):
        _, recorded = self.train({"steps": 1})
        for name, (default, _) in FLAGS.items():
            if default is not None and name != "steps":
                self.assertEqual(recorded[name], default, name)
        usage = self.run_train({"help": True}).stdout.decode()
        self.assertIn(as_flag("steps", FLAGS["steps"][0]), usage)

    # Each of these would be too slow or need a GPU, so it is enough that it gets past the flags.
    def test_the_wide_model_and_the_cuda_device_are_known(self):
        refusal = self.run_train(
            {"model": "wide", "microbatch_size": 4096, "global_batch": 8192, "seq_len": 4096}
        )
        self.assertRegex(refusal.stderr.decode(), r"out of memory: with 507\d{5} parameters")
        result = self.run_train(QUICK | {"device": "cuda"})
        if result.returncode != 0:
            self.assertRegex(result.stderr.decode(), "no GPU was found|--config=cuda")


if __name__ == "__main__":
    unittest.main()
