"""Opens an input file of any format, and yields its documents or conversations."""

import bz2
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import formats
import records
from conversations import Conversation, holds_messages, read_conversation
from messages import InputError, refuse_lfs_pointer
from text_file import BLOCK_CHARS, TextFile


class Document(NamedTuple):
    """`blocks` is the text in parts that are not empty. Read it before the next document."""

    where: str
    blocks: Iterator[str]


def open_zstandard(stream: io.BufferedReader) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "zstd")


DECOMPRESSORS: dict[str | None, Callable[[io.BufferedReader], Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "xz": lzma.open,
    "Zstandard": open_zstandard,
}
TEXT_READERS = {"JSON": records.read_json, "CSV": records.read_csv}
TYPE_NAMES = {
    type(None): "null",
    dict: "an object",
    list: "a list",
    int: "a number",
    float: "a number",
}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in the errors of the decompressors."""
    try:
        yield
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or f"it is cut short or damaged ({error})"
        raise InputError(f"cannot read {path}: {reason}") from error


def prose_blocks(path: Path, file: TextFile) -> Iterator[str]:
    with reading(path):
        yield from file.blocks()


def record_document(where: str, value: object, field: str) -> Document:
    if not isinstance(value, str):
        found = TYPE_NAMES.get(type(value), f"of the type {type(value).__name__}")
        raise InputError(f'{where}: the field "{field}" is {found}, and not a string')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where} has half of a surrogate pair") from error
    starts = range(0, len(value), BLOCK_CHARS)
    return Document(where, (value[start : start + BLOCK_CHARS] for start in starts))


def read_documents(path: Path, field: str, as_text: bool) -> Iterator[Document | Conversation]:
    """With `as_text`, a text file is one document whatever it looks like."""
    name = str(path)
    with reading(path), contextlib.ExitStack() as opened:
        stream = opened.enter_context(path.open("rb"))
        if decompress := DECOMPRESSORS.get(formats.by_signature(stream.peek())):
            stream = opened.enter_context(io.BufferedReader(decompress(stream)))
        refuse_lfs_pointer(name, stream.peek())
        kind = formats.by_signature(stream.peek())
        if kind is None and path.suffix.lower() == ".parquet":
            kind = "Parquet"
        if kind in ("Parquet", "Arrow", "Arrow stream"):
            values = records.read_columns(name, stream, kind, field)
        elif kind:
            raise InputError(f"{name} is a {kind} file; extract the text or the data set from it")
        else:
            file = TextFile(name, stream)
            kind = "text" if as_text else formats.of_text(path, file.head, field)
            if kind == "text":
                yield Document(name, prose_blocks(path, file))
                return
            if kind not in TEXT_READERS:
                raise InputError(f"{name} is {kind}; convert it to JSON Lines. {records.AS_TEXT}")
            values = TEXT_READERS[kind](file, field)
        for where, record in values:
            if field not in record:
                yield read_conversation(where, record)
            elif holds_messages(field, record[field]):
                yield read_conversation(where, record | {"messages": record[field]})
            else:
                yield record_document(where, record[field], field)
