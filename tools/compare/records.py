"""Reads JSON files into dataclasses. Unknown keys are ignored, and wrong types are refused."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, TypeVar

import msgspec

MAX_DOCUMENT_BYTES = 64 << 20
MAX_LINE_BYTES = 1 << 20

Record = TypeVar("Record")
Warn = Callable[[str], None]


class CompareError(Exception):
    """A mistake in the input or the surroundings, with a message of one line for the user."""


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    try:
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise CompareError(f"{path} is not a regular file")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise CompareError(f"cannot read {path}: {error.strerror}") from error


def read_document(path: str, kind: type[Record]) -> Record:
    with _opened(path) as file:
        text = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(text) > MAX_DOCUMENT_BYTES:
        raise CompareError(f"{path} is larger than {MAX_DOCUMENT_BYTES >> 20} MiB")
    try:
        record: Record = msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CompareError(f"{path}: {error}") from error
    return record


def read_lines(path: str, kind: type[Record], warn: Warn) -> Iterator[tuple[int, Record]]:
    """Streams line numbers and records. A last line that is not whole JSON is only a warning."""
    decode = msgspec.json.Decoder(kind).decode
    with _opened(path) as file:
        number = 0
        while line := file.readline(MAX_LINE_BYTES + 1):
            number += 1
            if len(line) > MAX_LINE_BYTES:
                raise CompareError(f"{path}:{number}: longer than {MAX_LINE_BYTES >> 20} MiB")
            try:
                record = decode(line)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                if line.isspace():
                    continue
                # A live run may have added to the file since, so a missing newline decides first.
                last = not line.endswith(b"\n") or not file.read(1)
                if not last or isinstance(error, msgspec.ValidationError):
                    raise CompareError(f"{path}:{number}: {error}") from error
                warn(f"{path}:{number}: the last line is torn, and was left out")
                return
            yield number, record
