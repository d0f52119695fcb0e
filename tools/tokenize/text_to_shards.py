"""Turns text into llm.c token shards with a model's own tokenizer.

A text file is one document. A .jsonl file has one on each line, in the field "text".
"""

import argparse
import glob
import json
import os
import shlex
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from tokenizers import Tokenizer

HEADER = struct.Struct("<3i1012x")
MAX_SHARD_TOKENS = 2**31 - 1
MAX_SHARDS = 25_000  # As many as the trainer takes.
# A tokenizer needs over a hundred bytes for each character, so long texts go in pieces.
PIECE_CHARS = 1 << 20
MAX_LINE_CHARS = 1 << 24
MAX_MODEL_FILE_BYTES = 1 << 28
LFS_POINTER = "version https://git-lfs"


class InputError(Exception):
    """A mistake of the caller's, told without a traceback."""


def read_lines(path: Path, max_chars: int = MAX_LINE_CHARS) -> Iterator[str]:
    """Without a byte-order mark, and with every kind of line end as a line feed."""
    with path.open(encoding="utf-8-sig") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(max_chars + 1), ""), 1):
                if number == 1 and line.startswith(LFS_POINTER):
                    raise InputError(f"{path} is a Git LFS pointer; run `git lfs pull`")
                if len(line) > max_chars:
                    raise InputError(f"{path}:{number} has over {max_chars:,} characters")
                if "\0" in line:
                    raise InputError(f"{path}:{number} has a zero byte, so it is not UTF-8 text")
                yield line
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text: {error.reason}") from error


def read_model_file(path: Path) -> str:
    if path.stat().st_size > MAX_MODEL_FILE_BYTES:
        raise InputError(f"{path} has over {MAX_MODEL_FILE_BYTES:,} bytes")
    return "".join(read_lines(path, MAX_MODEL_FILE_BYTES))


def json_field(where: str, text: str, name: str) -> object:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from error
    return value.get(name) if isinstance(value, dict) else None


def load_tokenizer(model: Path) -> Tokenizer:
    path = model / "tokenizer.json"
    if not path.is_file():
        raise InputError(
            f"there is no {path}. For a model with another kind of tokenizer file, transformers"
            " writes one: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    text = read_model_file(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The package raises nothing more specific.
        raise InputError(f"{path} is not a tokenizer: {error}") from error
    # A saved tokenizer may carry these from its last use.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def document_marks(model: Path, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text; by default the model's end token after."""
    probe = tokenizer.encode("a")
    own = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    if not own:
        raise InputError(f'{model / "tokenizer.json"} has no token for "a"')
    before, after = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
    config = model / "config.json"
    if after or not config.exists():
        return before, after
    end = json_field(str(config), read_model_file(config), "eos_token_id")
    if isinstance(end, list):
        end = end[0] if end else None
    if end is None:
        return before, []
    if not isinstance(end, int) or end not in tokenizer.get_vocab().values():
        raise InputError(f"{config}: eos_token_id is not a token of the tokenizer")
    return before, [end]


def pieces(lines: Iterable[str]) -> Iterator[str]:
    """Cuts before a line that starts with no space, where tokenizers split anyway."""
    held: list[str] = []
    size = 0
    for line in lines:
        clean = not line[0].isspace() and held and not held[-1][-2:].isspace()
        if size >= (PIECE_CHARS if clean else 4 * PIECE_CHARS):
            yield "".join(held)
            held, size = [], 0
        held.append(line)
        size += len(line)
    yield "".join(held)


def documents(path: Path) -> Iterator[Iterable[str]]:
    if path.suffix.lower() != ".jsonl":
        yield pieces(read_lines(path))
        return
    for number, line in enumerate(read_lines(path), 1):
        if line.isspace():
            continue
        text = json_field(f"{path}:{number}", line, "text")
        if not isinstance(text, str):
            raise InputError(f'{path}:{number} has no string in the field "text"')
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{path}:{number} has half of a surrogate pair") from error
        yield [text]


def encode(model: Path, tokenizer: Tokenizer, paths: list[Path]) -> Iterator[list[int]]:
    before, after = document_marks(model, tokenizer)
    for path in paths:
        for document in documents(path):
            begun = False
            for piece in filter(None, document):
                ids = tokenizer.encode(piece, add_special_tokens=False).ids
                yield ids if begun else before + ids
                begun = True
            if begun:
                yield after


def write_shards(runs: Iterable[list[int]], out: Path, shard_tokens: int, wide: bool) -> int:
    """Returns the token count. Shards get their names last, so a failure leaves none to match."""
    magic, version, code = (20240801, 7, "I") if wide else (20240520, 1, "H")
    width = struct.calcsize(code)
    written: list[Path] = []
    held = bytearray()
    total = 0

    def flush() -> None:
        if len(written) == MAX_SHARDS:
            raise InputError(f"that makes over {MAX_SHARDS:,} shards; raise --shard_tokens")
        data = held[: shard_tokens * width]
        del held[: len(data)]
        written.append(out / f"{len(written):05}.partial")
        with written[-1].open("wb") as file:
            file.writelines([HEADER.pack(magic, version, len(data) // width), data])

    try:
        for ids in runs:
            held += struct.pack(f"<{len(ids)}{code}", *ids)
            total += len(ids)
            while len(held) >= shard_tokens * width:
                flush()
        if held:
            flush()
        for path in written:
            path.rename(path.with_suffix(".bin"))
    finally:
        for path in written:
            path.unlink(missing_ok=True)
    return total


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def parse() -> argparse.Namespace:
    parser = Parser(prog="tokenize", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="text or .jsonl, in UTF-8")
    add("--model", type=Path, required=True, help="a model's folder, with tokenizer.json")
    add("--out", type=Path, help="a folder for the shards, which holds none yet")
    add("--shard_tokens", type=int, default=10**8, metavar="N", help="default: 100 million")
    add("--decode", nargs="+", type=int, metavar="ID", help="only print these tokens as text")
    flags = parser.parse_intermixed_args()
    if not flags.decode and not (flags.files and flags.out):
        parser.error("give --out and at least one file")
    if not 1 <= flags.shard_tokens <= MAX_SHARD_TOKENS:
        parser.error(f"--shard_tokens must be from 1 to {MAX_SHARD_TOKENS:,}")
    return flags


def run(flags: argparse.Namespace) -> str:
    tokenizer = load_tokenizer(flags.model)
    known = set(tokenizer.get_vocab().values())
    if flags.decode:
        if unknown := set(flags.decode) - known:
            raise InputError(f"the tokenizer has no token {min(unknown)}")
        return str(tokenizer.decode(flags.decode, skip_special_tokens=False))
    for path in flags.files:  # Before the hours that the files ahead of it may take.
        if not path.exists():
            raise InputError(f"there is no file {path}")
    flags.out.mkdir(parents=True, exist_ok=True)
    if any(flags.out.glob("*.bin")):
        raise InputError(f"{flags.out} holds shards already; remove them or choose another --out")
    runs = encode(flags.model, tokenizer, flags.files)
    total = write_shards(runs, flags.out, flags.shard_tokens, max(known, default=0) >= 1 << 16)
    if total == 0:
        raise InputError("the files hold no text")
    pattern = os.path.join(glob.escape(str(flags.out)), "*.bin")
    return f"Wrote {total:,} tokens. Train on them with --data={shlex.quote(pattern)}"


def main() -> int:
    try:
        # `bazel run` starts a program in its runfiles.
        if caller := os.environ.get("BUILD_WORKING_DIRECTORY"):
            os.chdir(caller)
        print(run(parse()))
    except (InputError, OSError) as error:
        print(f"tokenize: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
