"""Turns text or chats into llm.c token shards, with a model's tokens as `transformers` gives them.

A file of prose is one document. JSON Lines, a JSON array, CSV, TSV, Parquet and Arrow have one in
each record. Text is UTF-8, and may be compressed with gzip, bzip2, xz or Zstandard.

A record with `messages`, or with `prompt` and `completion`, is a conversation. It gets the model's
chat template, and only the assistant's answers count in the loss.
"""

import argparse
import glob
import itertools
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn, TypeVar

from chat import ChatStream, render
from conversations import Conversation
from documents import Document, read_documents
from messages import InputError, warn
from model_tokenizer import ModelTokenizer, load_tokenizer
from records import DEFAULT_FIELD
from shards import MAX_SHARD_TOKENS, write_conversations, write_shards
from token_stream import TokenStream

T = TypeVar("T", Document, Conversation)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def parse(words: list[str]) -> argparse.Namespace:
    parser = Parser(prog="tokenize", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="prose or a data set")
    add("--model", type=Path, required=True, help="a model's folder, with its tokenizer's files")
    add("--out", type=Path, help="a folder for the shards, which holds none yet")
    add("--field", default=DEFAULT_FIELD, help='the field with the text or chat; default: "text"')
    add("--as_text", action="store_true", help="read text as prose, even if it looks like data")
    add("--shard_tokens", type=int, default=10**8, metavar="N", help="default: 100 million")
    add("--decode", nargs="+", type=int, metavar="ID", help="only print these tokens as text")
    add("--encode", metavar="TEXT", help="only print the tokens of this prompt")
    add("--chat", action="store_true", help="with --encode: as a question in the chat template")
    flags = parser.parse_intermixed_args(words)
    if flags.chat and flags.encode is None:
        parser.error("--chat is only for --encode; conversations in files need no flag")
    if not flags.decode and flags.encode is None and not (flags.files and flags.out):
        parser.error("give --out and at least one file")
    if not 1 <= flags.shard_tokens <= MAX_SHARD_TOKENS:
        parser.error(f"--shard_tokens must be from 1 to {MAX_SHARD_TOKENS:,}")
    return flags


def decode(flags: argparse.Namespace) -> str:
    tokenizer = load_tokenizer(flags.model)
    if unknown := set(flags.decode) - tokenizer.vocabulary:
        raise InputError(f"the tokenizer has no token {min(unknown)}")
    return tokenizer.decode(flags.decode)


def encode_prompt(flags: argparse.Namespace) -> str:
    tokenizer = load_tokenizer(flags.model)
    text, begin = flags.encode, tokenizer.begin
    if flags.chat:
        question = Conversation("--encode", [{"role": "user", "content": text}], answers=[])
        text, begin = render(tokenizer, question, 1, then_answer=True), []
    return " ".join(map(str, begin + tokenizer.encode([text])[0]))


def all_of(kind: type[T], records: Iterable[Document | Conversation]) -> Iterator[T]:
    for record in records:
        if not isinstance(record, kind):
            found = "a conversation" if isinstance(record, Conversation) else "plain text"
            raise InputError(f"{record.where} is {found}, unlike what precedes it; use one kind")
        yield record


def shard_documents(
    flags: argparse.Namespace, tokenizer: ModelTokenizer, documents: Iterable[Document]
) -> tuple[int, str]:
    stream = TokenStream(tokenizer, documents)
    total = write_shards(stream, flags.out, flags.shard_tokens, tokenizer.is_wide)
    begin, end = (
        " ".join(tokenizer.pretrained.convert_ids_to_tokens(ids)) or "nothing"
        for ids in (tokenizer.begin, tokenizer.end)
    )
    count = stream.document_count
    return total, f"Documents: {count:,}, each with {begin} before it and {end} after it."


def shard_conversations(
    flags: argparse.Namespace, tokenizer: ModelTokenizer, conversations: Iterable[Conversation]
) -> tuple[int, str]:
    stream = ChatStream(tokenizer, conversations)
    total = write_conversations(stream, flags.out, flags.shard_tokens, tokenizer.is_wide)
    if count := stream.unanswered_count:
        warn(f'{count:,} of the conversations have no answer with the role "assistant"')
    return total, (
        f"Conversations: {stream.conversation_count:,}, with {stream.counted_tokens:,} tokens of"
        f" answers. The longest fits in --seq_len={stream.longest - 1}."
    )


def encode_files(flags: argparse.Namespace) -> str:
    for path in flags.files:  # Before the hours that the files ahead of it may take.
        if not path.exists():
            raise InputError(f"there is no file {path}")
        if path.is_dir():
            raise InputError(f"{path} is a folder; name the files in it")
    if any(flags.out.glob("*.bin")) or any(flags.out.glob("[0-9]*.mask")):
        raise InputError(f"{flags.out} holds shards already; remove them or choose another --out")
    tokenizer = load_tokenizer(flags.model)
    flags.out.mkdir(parents=True, exist_ok=True)
    rest = (
        each for path in flags.files for each in read_documents(path, flags.field, flags.as_text)
    )
    first = list(itertools.islice(rest, 1))
    records = itertools.chain(first, rest)
    if first and isinstance(first[0], Conversation):
        total, summary = shard_conversations(flags, tokenizer, all_of(Conversation, records))
    else:
        total, summary = shard_documents(flags, tokenizer, all_of(Document, records))
    if total == 0:
        raise InputError("the files hold no text")
    pattern = os.path.join(glob.escape(str(flags.out)), "*.bin")
    return f"{summary}\nWrote {total:,} tokens. Train on them with --data={shlex.quote(pattern)}"


def main(words: list[str]) -> int:
    try:
        # `bazel run` starts a program in its runfiles.
        if caller := os.environ.get("BUILD_WORKING_DIRECTORY"):
            os.chdir(caller)
        flags = parse(words)
        action = encode_files if flags.encode is None else encode_prompt
        print(decode(flags) if flags.decode else action(flags))
    except (InputError, OSError) as error:
        print(f"tokenize: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
