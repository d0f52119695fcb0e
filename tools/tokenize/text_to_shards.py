"""Turns text into llm.c token shards, with the tokens that `transformers` gives for a model.

A file of prose is one document. JSON Lines, a JSON array, CSV, TSV, Parquet and Arrow have one in
each record. Text is UTF-8, and may be compressed with gzip, bzip2, xz or Zstandard.
"""

import argparse
import glob
import os
import shlex
import sys
from pathlib import Path
from typing import NoReturn

from documents import read_documents
from messages import InputError
from model_tokenizer import load_tokenizer
from shards import MAX_SHARD_TOKENS, write_shards
from token_stream import TokenStream


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def parse(words: list[str]) -> argparse.Namespace:
    parser = Parser(prog="tokenize", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="prose or a data set")
    add("--model", type=Path, required=True, help="a model's folder, with its tokenizer's files")
    add("--out", type=Path, help="a folder for the shards, which holds none yet")
    add("--field", default="text", help='the field or column with the text; default: "text"')
    add("--as_text", action="store_true", help="read text as prose, even if it looks like data")
    add("--shard_tokens", type=int, default=10**8, metavar="N", help="default: 100 million")
    add("--decode", nargs="+", type=int, metavar="ID", help="only print these tokens as text")
    flags = parser.parse_intermixed_args(words)
    if not flags.decode and not (flags.files and flags.out):
        parser.error("give --out and at least one file")
    if not 1 <= flags.shard_tokens <= MAX_SHARD_TOKENS:
        parser.error(f"--shard_tokens must be from 1 to {MAX_SHARD_TOKENS:,}")
    return flags


def decode(flags: argparse.Namespace) -> str:
    tokenizer = load_tokenizer(flags.model)
    if unknown := set(flags.decode) - tokenizer.vocabulary:
        raise InputError(f"the tokenizer has no token {min(unknown)}")
    return tokenizer.decode(flags.decode)


def encode(flags: argparse.Namespace) -> str:
    for path in flags.files:  # Before the hours that the files ahead of it may take.
        if not path.exists():
            raise InputError(f"there is no file {path}")
        if path.is_dir():
            raise InputError(f"{path} is a folder; name the files in it")
    if any(flags.out.glob("*.bin")):
        raise InputError(f"{flags.out} holds shards already; remove them or choose another --out")
    tokenizer = load_tokenizer(flags.model)
    flags.out.mkdir(parents=True, exist_ok=True)
    stream = TokenStream(
        tokenizer,
        (each for path in flags.files for each in read_documents(path, flags.field, flags.as_text)),
    )
    wide = max(tokenizer.vocabulary) >= 1 << 16
    total = write_shards(stream, flags.out, flags.shard_tokens, wide)
    if total == 0:
        raise InputError("the files hold no text")
    begin, end = (
        " ".join(tokenizer.pretrained.convert_ids_to_tokens(ids)) or "nothing"
        for ids in (tokenizer.begin, tokenizer.end)
    )
    pattern = os.path.join(glob.escape(str(flags.out)), "*.bin")
    return (
        f"Documents: {stream.document_count:,}, each with {begin} before it and {end} after it.\n"
        f"Wrote {total:,} tokens. Train on them with --data={shlex.quote(pattern)}"
    )


def main(words: list[str]) -> int:
    try:
        # `bazel run` starts a program in its runfiles.
        if caller := os.environ.get("BUILD_WORKING_DIRECTORY"):
            os.chdir(caller)
        flags = parse(words)
        print(decode(flags) if flags.decode else encode(flags))
    except (InputError, OSError) as error:
        print(f"tokenize: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
