"""//tools/tokenize as a process, with tokenizers whose ids can be read off the text."""

import json
import math
import os
import shlex
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, processors

BEGIN, END = 1, 2
WORDS = {"?": 0, "<s>": BEGIN, "</s>": END, "one": 3, "two": 4, "café": 5, "\n": 6}


class TokenizeTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = self.folder / "Zoë's model"
        self.model.mkdir()
        self.save_model(WORDS)

    def save_model(self, words):
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split("\n", "isolated")]
        )
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BEGIN)]
        )
        tokenizer.enable_truncation(3)
        tokenizer.save(str(self.model / "tokenizer.json"))
        (self.model / "config.json").write_text(json.dumps({"eos_token_id": [END, 0]}))

    def call(self, program, *words):
        return subprocess.run(
            [os.environ[program], *words],
            env={**os.environ, "BUILD_WORKING_DIRECTORY": str(self.folder)},
            capture_output=True,
            text=True,
        )

    def tokenize(self, files, *flags):
        for name, contents in files.items():
            (self.folder / name).write_bytes(contents)
        return self.call("TOKENIZE", f"--model={self.model}", "--out=out", *files, *flags)

    def shards(self, magic=20240520, version=1, code="H"):
        shards = []
        for path in sorted((self.folder / "out").iterdir()):
            data = path.read_bytes()
            header = struct.unpack("<256i", data[:1024])
            self.assertEqual(header, (magic, version, header[2]) + (0,) * 253)
            shards.append(list(struct.unpack(f"<{header[2]}{code}", data[1024:])))
        return shards

    def test_documents_are_marked_and_run_across_shards(self):
        files = {
            "as Windows saves.txt": "\ufeffone café\r\ntwo one".encode(),
            "lines.jsonl": b'{"text": "two"}\n\n{"text": ""}\n{"id": 1, "text": "caf\\u00e9"}',
        }
        self.assertIn("Wrote 13 tokens", self.tokenize(files, "--shard_tokens=5").stdout)
        self.assertEqual(
            self.shards(), [[BEGIN, 3, 5, 6, 4], [3, END, BEGIN, 4, END], [BEGIN, 5, END]]
        )
        self.assertIn("holds shards already", self.tokenize(files).stderr)

    def test_a_long_text_is_one_document(self):
        lines = 1100
        self.tokenize({"long.txt": (b"one " + b"x" * 1000 + b"\n") * lines})
        self.assertEqual(self.shards(), [[BEGIN] + [3, 0, 6] * lines + [END]])

    def test_ids_beyond_16_bits_take_the_wide_format(self):
        self.save_model({**WORDS, "big": 65536})
        self.tokenize({"text": b"big one"})
        self.assertEqual(self.shards(20240801, 7, "I"), [[BEGIN, 65536, 3, END]])

    def test_bad_input_is_named_and_leaves_no_shard(self):
        for name, contents, reason in [
            ("latin.txt", b"caf\xe9 ", "latin.txt is not UTF-8"),
            ("pointer.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
            ("field.jsonl", b'{"text": "one"}\n{"body": "two"}', "field.jsonl:2 has no string"),
            ("deep.jsonl", b"[" * 100_000, "deep.jsonl:1 is not valid JSON"),
        ]:
            result = self.tokenize({"good.txt": b"one two", name: contents}, "--shard_tokens=1")
            self.assertEqual(result.returncode, 1)
            self.assertIn(reason, result.stderr)
            self.assertEqual(self.shards(), [])
        (self.model / "tokenizer.json").write_text("{}")
        self.assertIn("is not a tokenizer", self.tokenize({"good.txt": b"one"}).stderr)

    def test_the_command_in_the_trainers_refusal_leads_to_a_run_whose_sample_decodes(self):
        config = {"vocab_size": 7, "hidden_size": 2, "intermediate_size": 2}
        config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": True}
        (self.model / "config.json").write_text(json.dumps(config))
        self.save_zero_weights()
        (self.folder / "my text.txt").write_text("one two café " * 10)
        flags = [f"--model={self.model}", "--steps=1", "--seq_len=4", "--global_batch=8"]

        refusal = self.call("TRAIN", *flags, "--data=my text.txt").stderr.splitlines()
        command = shlex.split(refusal[1])
        self.assertEqual(command[:4], ["tools/bazel", "run", "//tools/tokenize", "--"])
        self.call("TOKENIZE", *command[4:])
        run = self.call("TRAIN", *flags, shlex.split(refusal[2])[-1])
        self.assertIn("31 tokens", run.stdout, run.stderr)
        ids = run.stdout.split("Sample:\n")[1].splitlines()[0].split()
        text = self.call("TOKENIZE", f"--model={self.model}", "--decode", *ids).stdout
        self.assertTrue(text.startswith("<s> one two café one"), text)

    def save_zero_weights(self):
        shapes = {"embed_tokens": [7, 2], "norm": [2]}
        shapes |= {f"layers.0.{name}_layernorm": [2] for name in ("input", "post_attention")}
        shapes |= {f"layers.0.self_attn.{name}_proj": [2, 2] for name in "qkvo"}
        shapes |= {f"layers.0.mlp.{name}_proj": [2, 2] for name in ("gate", "up", "down")}
        entries, end = {}, 0
        for name, shape in shapes.items():
            offsets = [end, end := end + 4 * math.prod(shape)]
            entry = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
            entries[f"model.{name}.weight"] = entry
        header = json.dumps(entries).encode()
        file = struct.pack("<Q", len(header)) + header + bytes(end)
        (self.model / "model.safetensors").write_bytes(file)


if __name__ == "__main__":
    unittest.main()
