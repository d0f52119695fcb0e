"""Tells a file's format from its first bytes and its name."""

import json
import re
from pathlib import Path

from records import DELIMITERS, first_rows

SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "Zstandard": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "Parquet": rb"PAR1\x15",
    "Arrow": rb"ARROW1\0",
    "Arrow stream": rb"\xff\xff\xff\xff",
    "zip": rb"PK\x03\x04",
    "7z": rb"7z\xbc\xaf",
    "tar": rb"(?s).{257}ustar(\0|  \0)",
    "PDF": rb"%PDF-\d",
    "SQLite": rb"SQLite format 3\0",
}
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
SUFFIXES = {
    "JSON": (".json", ".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".jl"),
    "CSV": (".csv", ".tsv"),
    "XML": (".xml",),
    "YAML": (".yaml", ".yml"),
}

STRING = r'"(?:[^"\\\n]|\\.)*"'
# With single quotes too, which is how Python prints a record.
OBJECT_START = re.compile(rf"[\s\[]*\{{\s*({STRING}|'\w+')\s*:")
STRINGS_START = re.compile(rf'[\s\[]*\[\s*{STRING}\s*,\s*"')
# No prose is valid JSON for this long.
CONVINCING_CHARS = 1000
FIELD_NAME = re.compile(r"\w[\w.-]*( \w+)?")


def by_signature(head: bytes) -> str | None:
    return next((kind for kind, start in SIGNATURES.items() if re.match(start, head)), None)


def looks_like_json(head: str) -> bool:
    """True of damaged JSON too, and false of prose such as "[1] See below" or "{name} said"."""
    text = head.strip()
    lines = [line for line in text.split("\n") if line.strip()][:20]
    if len(lines) > 1 and 2 * sum(bool(OBJECT_START.match(line)) for line in lines) > len(lines):
        return True
    if not text.startswith(("[", "{")):
        return False
    has_records = bool(OBJECT_START.match(text) or STRINGS_START.match(text))
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        return has_records or error.pos > CONVINCING_CHARS
    except (ValueError, RecursionError):
        return True
    if has_records:  # Unless words follow on the same line.
        return not re.match(r"[ ,.:;]*\w", text[end:])
    return end == len(text) or all(map(is_json, lines[:3]))


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def looks_like_table(head: str, delimiter: str, field: str) -> bool:
    """A header with the field, or rows of one width that have a header or are split by tabs."""
    rows = first_rows(head, delimiter)
    if len(rows) < 2 or len(rows[0]) < 2:
        return False
    header = rows[0]
    if field in header:
        return True
    whole_rows = rows[1:-1] or rows[1:]  # `head` may end within the last.
    if any(len(row) != len(header) for row in whole_rows):
        return False
    names = header if header[0] else header[1:]  # pandas gives its index column no name.
    if len(names) > 1 and all(map(FIELD_NAME.fullmatch, names)):
        return True
    if delimiter == "\t":
        return len(rows) > 2 and all(row[0] and row[-1] for row in [header, *whole_rows])
    return field in map(str.strip, header)


def of_text(path: Path, head: str, field: str) -> str:
    """A key of `SUFFIXES`, or "text" for prose."""
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    if looks_like_json(head):
        return "JSON"
    for kind, suffixes in SUFFIXES.items():
        if path.suffix.lower() in suffixes:
            return kind
    if head.startswith("<?xml "):
        return "XML"
    if any(looks_like_table(head, delimiter, field) for delimiter in DELIMITERS):
        return "CSV"
    return "text"
