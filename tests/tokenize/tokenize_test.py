"""The shards that //tools/tokenize writes, and the way from them to a training run."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import numpy
import safetensors.numpy
from tool_case import LETTERS, ToolCase, letter_tokenizer


class TokenizeTest(ToolCase):
    def test_documents_run_across_shards(self):
        files = {"a.txt": "abc", "empty.txt": "", "a.jsonl": '{"text": "b"}\n{"text": "ca"}'}
        self.tokenize(files, "--shard_tokens=5")
        self.assertIn("Wrote 12 tokens", self.output)
        self.assertEqual(self.shards(), [[1, 3, 4, 5, 2], [1, 4, 2, 1, 5], [3, 2]])
        self.assertEqual(self.call("--out=out", "a.txt"), 1)
        self.assertIn("holds shards already", self.errors)

    def test_ids_beyond_16_bits_take_the_wide_format(self):
        unused = {str(id): id for id in range(len(LETTERS), 65536)}
        self.save_model(letter_tokenizer(LETTERS | unused | {"d": 65536}))
        self.tokenize({"text": "da"})
        self.assertEqual(self.shards(20240801, 7, "I"), [[1, 65536, 3, 2]])

    def test_a_late_error_leaves_no_shard(self):
        files = {"good.txt": "abc" * 30_000, "bad.jsonl": "{"}
        self.assert_refused(files, "bad.jsonl:1", "--shard_tokens=40000")

    def test_inputs_without_text_are_refused(self):
        self.assert_refused({"a.txt": "", "a.json": "[]", "a.jsonl": "\n"}, "hold no text")
        self.assert_refused({}, "there is no file absent.txt", "absent.txt")
        self.assert_refused({}, ". is a folder", ".")

    def test_decode_refuses_an_unknown_id(self):
        self.assertEqual(self.call("--decode", "3", "6"), 1)
        self.assertIn("has no token 6", self.errors)

    def start(self, program, *words):
        return subprocess.run([os.environ[program], *words], capture_output=True, text=True)

    def test_the_command_in_the_trainers_refusal_leads_to_a_run_whose_sample_decodes(self):
        config = {"vocab_size": 6, "hidden_size": 2, "intermediate_size": 2}
        config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": True}
        (self.model / "config.json").write_text(json.dumps(config))
        self.save_weights()
        (self.folder / "my text.txt").write_text("abc" * 10)
        flags = [f"--model={self.model}", "--steps=1", "--seq_len=4", "--global_batch=8"]

        refusal = self.start("TRAIN", *flags, "--data=my text.txt").stderr.splitlines()
        command = shlex.split(refusal[1])
        self.assertEqual(command[:4], ["tools/bazel", "run", "//tools/tokenize", "--"])
        self.assertEqual(self.start("TOKENIZE", *command[4:]).stderr, "")
        run = self.start("TRAIN", *flags, shlex.split(refusal[2])[-1])
        self.assertIn("32 tokens", run.stdout, run.stderr)
        self.call(*shlex.split(run.stdout.splitlines()[-1])[4:])
        self.assertTrue(self.output.startswith("<s> a b c a"), self.output)

        # As under `bazel run`. The tokenizer has no token for the shell's characters.
        os.environ["BUILD_WORKSPACE_DIRECTORY"] = str(Path(os.environ["TOKENIZE"]).parents[2])
        run = self.start("TRAIN", *flags, "--data=data_tokens", "--prompt=cb'$(a)")
        self.assertIn("Sample:\n<s> c b <unk> <unk> <unk> a <unk> ", run.stdout, run.stderr)

    def save_weights(self):
        shapes = {"embed_tokens": [6, 2], "norm": [2]}
        shapes |= {f"layers.0.{name}_layernorm": [2] for name in ("input", "post_attention")}
        shapes |= {f"layers.0.self_attn.{name}_proj": [2, 2] for name in "qkvo"}
        shapes |= {f"layers.0.mlp.{name}_proj": [2, 2] for name in ("gate", "up", "down")}
        random = numpy.random.default_rng(1)
        weights = {
            f"model.{name}.weight": random.random(shape, numpy.float32)
            for name, shape in shapes.items()
        }
        safetensors.numpy.save_file(weights, self.model / "model.safetensors")
