"""Reads UTF-8 text from a stream that may be a pipe, and keeps count of its lines."""

import io
import re
from collections.abc import Iterator

from messages import InputError

HEAD_CHARS = 1 << 16
# A prime, so that the blocks of a text that repeats itself end at different places in it.
BLOCK_CHARS = 65_521
MAX_LINE_CHARS = 1 << 30
# The decoder turns each byte that is not UTF-8 into a surrogate, so that its line can be found.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class TextFile:
    """Drops a byte-order mark, and turns every kind of line end into a line feed.

    `head` is the start of the text. `blocks` or `lines`, called once, gives all of the text.
    """

    def __init__(self, name: str, stream: io.BufferedReader) -> None:
        self.name = name
        self._text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        self._line = 1
        self.head = self._checked(self._text.read(HEAD_CHARS))

    def _checked(self, text: str) -> str:
        if bad := NOT_TEXT.search(text):
            line = self._line + text.count("\n", 0, bad.start())
            raise InputError(
                f"{self.name}:{line} is not UTF-8 text: it has the byte {ord(bad[0]) & 0xFF:#04x}."
                " Convert text in another encoding, such as UTF-16, with iconv"
            )
        self._line += text.count("\n")
        return text

    def blocks(self) -> Iterator[str]:
        block = self.head
        while block:
            yield block
            block = self._checked(self._text.read(BLOCK_CHARS))

    def lines(self) -> Iterator[str]:
        *whole, begun = self.head.split("\n")
        yield from (line + "\n" for line in whole)
        while line := begun + self._checked(self._text.readline(MAX_LINE_CHARS)):
            if len(line) >= MAX_LINE_CHARS:
                number = self._line - line.endswith("\n")
                raise InputError(f"{self.name}:{number} reaches {MAX_LINE_CHARS:,} characters")
            yield line
            begun = ""
