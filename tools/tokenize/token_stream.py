"""Encodes documents in bounded memory, with the tokens that each would get as a whole."""

import itertools
from collections.abc import Iterable, Iterator

from documents import Document
from messages import InputError
from model_tokenizer import ModelTokenizer

# A tokenizer needs over a hundred bytes for each character, so it gets about this many at a time.
BATCH_CHARS = 1 << 20
BATCH_DOCUMENTS = 1 << 10
CONTEXT_CHARS = 1 << 12
MAX_UNCUT_CHARS = 1 << 24


def encode_in_pieces(
    tokenizer: ModelTokenizer, where: str, blocks: Iterable[str]
) -> Iterator[list[int]]:
    """Cuts between two blocks, but only where the tokens before the cut ignore the text after it.

    A piece is encoded behind the end of the piece before it, whose tokens are then dropped. So what
    a tokenizer does at the start of a text, such as adding a space, happens only once.
    """
    piece, dropped = "", 0
    for block in blocks:
        if len(piece) >= BATCH_CHARS:
            context = piece[-CONTEXT_CHARS:]
            alone, continued = tokenizer.encode([context, context + block[:CONTEXT_CHARS]])
            if alone and continued[: len(alone)] == alone:
                [ids] = tokenizer.encode([piece])
                # In a long run of one character, the tokens depend on where the run began.
                settled = alone[len(alone) // 2 :]
                if ids[-len(settled) :] == settled:
                    yield ids[dropped:]
                    piece, dropped = context, len(alone)
        piece += block
        if len(piece) > MAX_UNCUT_CHARS:
            raise InputError(
                f"{where} has over {MAX_UNCUT_CHARS:,} characters that cannot be cut without"
                " changing their tokens; split it into several documents"
            )
    yield tokenizer.encode([piece])[0][dropped:]


class TokenStream:
    """The documents' tokens, in order. An empty document has none, and is not counted."""

    def __init__(self, tokenizer: ModelTokenizer, documents: Iterable[Document]) -> None:
        self.document_count = 0
        self._tokenizer = tokenizer
        self._documents = documents
        self._batch: list[str] = []
        self._batch_chars = 0

    def __iter__(self) -> Iterator[list[int]]:
        for document in self._documents:
            first = list(itertools.islice(document.blocks, 2))
            self.document_count += bool(first)
            if len(first) == 1:
                self._batch += first
                self._batch_chars += len(first[0])
                if self._batch_chars >= BATCH_CHARS or len(self._batch) >= BATCH_DOCUMENTS:
                    yield from self._flush()
            elif first:
                yield from self._flush()
                blocks = itertools.chain(first, document.blocks)
                yield self._tokenizer.begin
                yield from encode_in_pieces(self._tokenizer, document.where, blocks)
                yield self._tokenizer.end
        yield from self._flush()

    def _flush(self) -> Iterator[list[int]]:
        batch, self._batch, self._batch_chars = self._batch, [], 0
        for ids in self._tokenizer.encode(batch) if batch else []:
            yield self._tokenizer.begin + ids + self._tokenizer.end
