"""Writes llm.c token shards, and for conversations their masks. Both return the token count."""

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from messages import InputError

HEADER = struct.Struct("<3i1012x")
MASK_HEADER = struct.Struct("<4i")
MASK_MAGIC = 20261231
MASK_VERSION = 1
MAX_SHARD_TOKENS = 2**31 - 1
MAX_SHARDS = 25_000  # As many as the trainer takes.


def width_of(wide: bool) -> int:
    return 4 if wide else 2


def packed(ids: list[int], wide: bool) -> bytes:
    return struct.pack(f"<{len(ids)}{'I' if wide else 'H'}", *ids)


@contextlib.contextmanager
def shard_writer(out: Path, wide: bool) -> Iterator[Callable[[bytearray, bytes], None]]:
    """Takes each shard's packed tokens, and its mask file or nothing.

    Files get their names last, and shards after masks, so a failure leaves none to match.
    """
    magic, version = (20240801, 7) if wide else (20240520, 1)
    shards: list[Path] = []
    masks: list[Path] = []

    def write(data: bytearray, mask_file: bytes) -> None:
        if len(shards) == MAX_SHARDS:
            raise InputError(f"that makes over {MAX_SHARDS:,} shards; raise --shard_tokens")
        if mask_file:
            masks.append(out / f"{len(shards):05}.mask.partial")
            masks[-1].write_bytes(mask_file)
        shards.append(out / f"{len(shards):05}.bin.partial")
        with shards[-1].open("wb") as file:
            file.writelines([HEADER.pack(magic, version, len(data) // width_of(wide)), data])

    try:
        yield write
        for path in masks + shards:
            path.rename(path.with_suffix(""))
    finally:
        for path in masks + shards:
            path.unlink(missing_ok=True)


def write_shards(runs: Iterable[list[int]], out: Path, shard_tokens: int, wide: bool) -> int:
    size = shard_tokens * width_of(wide)
    held = bytearray()
    total = 0
    with shard_writer(out, wide) as write:
        for ids in runs:
            held += packed(ids, wide)
            total += len(ids)
            while len(held) >= size:
                write(held[:size], b"")
                del held[:size]
        if held:
            write(held, b"")
    return total


def write_conversations(
    conversations: Iterable[tuple[list[int], bytearray]], out: Path, shard_tokens: int, wide: bool
) -> int:
    """A shard holds whole conversations: as many as fit in `shard_tokens`, and at least one."""
    held, held_mask = bytearray(), bytearray()
    ends: list[int] = []
    total = 0
    with shard_writer(out, wide) as write:

        def flush() -> None:
            header = MASK_HEADER.pack(MASK_MAGIC, MASK_VERSION, len(held_mask), len(ends))
            write(held, header + packed(ends, wide=True) + held_mask)
            for part in (held, held_mask, ends):
                part.clear()

        for ids, mask in conversations:
            if ends and len(held_mask) + len(ids) > shard_tokens:
                flush()
            held.extend(packed(ids, wide))
            held_mask.extend(mask)
            ends.append(len(held_mask))
            total += len(ids)
        if ends:
            flush()
    return total
