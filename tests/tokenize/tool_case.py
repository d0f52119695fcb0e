"""Runs the tool in the test's process, with a model whose ids can be read off the text."""

import contextlib
import io
import json
import os
import shutil
import struct
import tempfile
import unittest
from pathlib import Path
from typing import Any
from unittest import mock

import text_to_shards
from tokenizers import Tokenizer, models, processors

LETTERS = {"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4, "c": 5}
SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def letter_tokenizer(vocabulary: dict[str, int] = LETTERS, template: str = "<s> $A") -> Any:
    """Gives one token for each character."""
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    special = [(token, id) for token, id in vocabulary.items() if token.startswith("<")]
    tokenizer.add_special_tokens([token for token, _ in special])
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    return tokenizer


class ToolCase(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(contextlib.chdir(self.folder))
        self.enterContext(mock.patch.dict(os.environ, BUILD_WORKING_DIRECTORY=str(self.folder)))
        self.model = self.folder / "Zoë's model"
        self.save_model(letter_tokenizer(), tokenizer_config=SPECIAL)

    def save_model(self, tokenizer: Any, **json_files: dict[str, Any]) -> None:
        """Replaces the model's folder. Its config is a Llama's, with the keys of `config`."""
        shutil.rmtree(self.model, ignore_errors=True)
        self.model.mkdir()
        if tokenizer:
            tokenizer.save(str(self.model / "tokenizer.json"))
        json_files["config"] = {"model_type": "llama"} | json_files.get("config", {})
        for name, value in json_files.items():
            (self.model / f"{name}.json").write_text(json.dumps(value))

    def call(self, *words: str) -> int:
        """Keeps what the tool printed in `output` and `errors`."""
        output, errors = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
            code: int = text_to_shards.main([f"--model={self.model}", *words])
        self.output, self.errors = output.getvalue(), errors.getvalue()
        return code

    def tokenize(self, files: dict[str, str | bytes], *flags: str) -> int:
        shutil.rmtree("out", ignore_errors=True)
        for name, contents in files.items():
            Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return self.call("--out=out", *files, *flags)

    def shards(self, magic: int = 20240520, version: int = 1, code: str = "H") -> list[list[int]]:
        shards = []
        for path in sorted(Path("out").glob("*")):
            data = path.read_bytes()
            header = struct.unpack("<256i", data[:1024])
            self.assertEqual(header, (magic, version, header[2]) + (0,) * 253)
            shards.append(list(struct.unpack(f"<{header[2]}{code}", data[1024:])))
        return shards

    def tokens(self, files: dict[str, str | bytes], *flags: str) -> list[int]:
        self.assertEqual(self.tokenize(files, *flags), 0, self.errors)
        [shard] = self.shards()
        return shard

    def assert_refused(self, files: dict[str, str | bytes], reason: str, *flags: str) -> None:
        self.assertEqual(self.tokenize(files, *flags), 1)
        self.assertIn(reason, self.errors)
        self.assertEqual(self.shards(), [])
