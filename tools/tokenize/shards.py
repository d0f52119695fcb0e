"""Writes llm.c token shards."""

import struct
from collections.abc import Iterable
from pathlib import Path

from messages import InputError

HEADER = struct.Struct("<3i1012x")
MAX_SHARD_TOKENS = 2**31 - 1
MAX_SHARDS = 25_000  # As many as the trainer takes.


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
