"""Loads a model's tokenizer through `transformers`, and chooses the token that ends a document."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from messages import InputError, refuse_lfs_pointer, warn

# `transformers` reads these as it is imported. Its only advice here is that PyTorch is absent.
os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_NO_ADVISORY_WARNINGS="1")

MAX_FILE_BYTES = 1 << 28
JSON_FILES = (
    "added_tokens.json",
    "config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
# All of config.json that bears on the tokenizer. The rest is the trainer's to judge.
CONFIG_KEYS = ("model_type", "tokenizer_class", "transformers_version")
SAMPLE_TEXT = "The quick brown fox's 12345 cafés,\nand a dog."


@dataclass(frozen=True)
class ModelTokenizer:
    """A document's tokens are `begin`, then those that `encode` gives for its text, then `end`."""

    pretrained: Any
    vocabulary: frozenset[int]
    begin: list[int]
    end: list[int]

    @property
    def is_wide(self) -> bool:
        """Whether a token may need more than 16 bits."""
        return max(self.vocabulary) >= 1 << 16

    def encode(self, texts: list[str]) -> list[list[int]]:
        return list(self._call(texts)["input_ids"])

    def encode_with_ends(self, texts: list[str]) -> list[tuple[list[int], list[int]]]:
        """Each text's tokens, and the position in the text at which each token ends."""
        if not self.pretrained.is_fast:
            raise InputError("conversations need the model's tokenizer.json")
        encoded = self._call(texts, return_offsets_mapping=True)
        return [
            (ids, [end for _, end in offsets])
            for ids, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        ]

    def _call(self, texts: list[str], **options: bool) -> Any:
        try:
            return self.pretrained(
                texts,
                add_special_tokens=False,
                return_attention_mask=False,
                verbose=False,
                **options,
            )
        except Exception as error:  # Such as an unknown word, where no token stands for those.
            raise InputError(f"the tokenizer cannot encode the text: {error}") from error

    def decode(self, ids: list[int]) -> str:
        return str(self.pretrained.decode(ids, clean_up_tokenization_spaces=False))


def read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        contents = file.read(MAX_FILE_BYTES + 1)
    if len(contents) > MAX_FILE_BYTES:
        raise InputError(f"{path} has over {MAX_FILE_BYTES:,} bytes")
    refuse_lfs_pointer(path, contents)
    return contents


def read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_file(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} is not a JSON object")
    return value


def check_vocabulary_file(model: Path) -> None:
    """Without one, `transformers` makes up a tokenizer that has only special tokens."""
    name = next((name for name in VOCABULARY_FILES if (model / name).exists()), None)
    if name is None:
        raise InputError(f"{model} has no tokenizer: none of {', '.join(VOCABULARY_FILES)}")
    contents = read_file(model / name)
    if name == "vocab.json":
        read_file(model / "merges.txt")
    elif name.endswith(".model"):  # `transformers` would only ask for the package `tiktoken`.
        import sentencepiece

        try:
            sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(contents)
        except RuntimeError as error:
            raise InputError(
                f"{model / name} is not a SentencePiece model; add the model's tokenizer.json"
            ) from error


def from_pretrained(model: Path, files: dict[str, dict[str, Any]]) -> Any:
    """Shows `transformers` the folder with `files` written again, since it refuses a BOM."""
    import transformers  # It takes a second, which --help and a mistyped path need not wait.

    config = {
        key: value for key, value in files.get("config.json", {}).items() if key in CONFIG_KEYS
    }
    # `AutoTokenizer` would guess a class from the model's type, and rebuild the tokenizer as one.
    unnamed = "tokenizer_config.json" not in files and not config.get("tokenizer_class")
    as_saved = unnamed and "tokenizer.json" in files
    loader = transformers.TokenizersBackend if as_saved else transformers.AutoTokenizer
    with tempfile.TemporaryDirectory() as folder:
        for name, value in files.items():
            Path(folder, name).write_text(json.dumps(config if name == "config.json" else value))
        for path in model.absolute().iterdir():
            if path.name not in files:
                Path(folder, path.name).symlink_to(path)
        try:
            return loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # The package raises every kind, `Exception` itself included.
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"the tokenizer of {model} needs the model's own code, which is never run. If"
                    " its files are enough, remove auto_map from tokenizer_config.json"
                ) from error
            if "Couldn't instantiate the backend" in str(error):
                raise InputError(
                    f"{model} has no tokenizer.json, so its tokenizer_config.json must name the"
                    " tokenizer_class that reads its vocabulary"
                ) from error
            reason = f"{type(error).__name__}: {error}".replace(folder, str(model))
            raise InputError(
                f"transformers finds no valid tokenizer in {model}: {reason}"
            ) from error


def warn_if_rebuilt(model: Path, tokenizer: ModelTokenizer, saved: dict[str, Any]) -> None:
    """A class such as `LlamaTokenizer` keeps tokenizer.json's vocabulary, but not its rules."""
    import tokenizers

    kind = type(tokenizer.pretrained).__name__
    if kind == "TokenizersBackend":
        return
    original = tokenizers.Tokenizer.from_str(
        json.dumps(saved | {"truncation": None, "padding": None})
    )
    if [original.encode(SAMPLE_TEXT, add_special_tokens=False).ids] != tokenizer.encode(
        [SAMPLE_TEXT]
    ):
        warn(
            f"transformers rebuilds the tokenizer as a {kind}, whose tokens differ from those of"
            f" {model / 'tokenizer.json'}. To use that file as it is, set tokenizer_class to"
            ' "PreTrainedTokenizerFast" in tokenizer_config.json'
        )


def added_tokens(pretrained: Any, vocabulary: frozenset[int]) -> tuple[list[int], list[int]]:
    """What the tokenizer itself puts before and after a text."""
    text = pretrained.decode(sorted(vocabulary)[-8:])  # Any vocabulary has tokens for this.
    probe = pretrained(text, return_special_tokens_mask=True, verbose=False)
    ids, added = probe["input_ids"], probe["special_tokens_mask"]
    return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]


def end_token(model: Path, pretrained: Any, config: dict[str, Any], begin: list[int]) -> list[int]:
    if pretrained.eos_token:
        return [pretrained.eos_token_id]
    vocabulary = pretrained.get_vocab()
    end = config.get("eos_token_id")
    if isinstance(end, list):
        end = end[0] if end else None
    # Early conversions of Llama give null here, or the id of `<s>`.
    if (end is None or end in begin) and "</s>" in vocabulary:
        return [vocabulary["</s>"]]
    if end is None:
        warn(f"nothing ends a document; set eos_token in {model / 'tokenizer_config.json'}")
        return []
    if type(end) is not int or end not in vocabulary.values():
        raise InputError(f"{model / 'config.json'}: eos_token_id is not a token of the tokenizer")
    return [end]


def load_tokenizer(model: Path) -> ModelTokenizer:
    if not model.is_dir():
        raise InputError(f"--model: there is no folder {model}; a model must be downloaded first")
    check_vocabulary_file(model)
    # A dangling link is an error, and not an absent file.
    files = {
        name: read_object(model / name) for name in JSON_FILES if os.path.lexists(model / name)
    }
    pretrained = from_pretrained(model, files)
    kind = type(pretrained).__name__
    readable = {"tokenizer.json", *pretrained.vocab_files_names.values()}
    if not any((model / name).exists() for name in readable):
        raise InputError(f"{model} has none of the files that a {kind} reads")
    auto_map = files.get("tokenizer_config.json", {}).get("auto_map", {})
    if isinstance(auto_map, list) or "AutoTokenizer" in auto_map:
        warn(f"the model's own code (auto_map) is not run; the tokens are those of a {kind}")
    vocabulary = frozenset(pretrained.get_vocab().values())
    try:
        begin, end = added_tokens(pretrained, vocabulary)
    except Exception as error:
        raise InputError(
            f"the tokenizer of {model} cannot encode its own tokens: {error}"
        ) from error
    end = end or end_token(model, pretrained, files.get("config.json", {}), begin)
    tokenizer = ModelTokenizer(pretrained, vocabulary, begin, end)
    if "tokenizer.json" in files:
        warn_if_rebuilt(model, tokenizer, files["tokenizer.json"])
    return tokenizer
