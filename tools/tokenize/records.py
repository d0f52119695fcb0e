"""Reads the text or the conversation of each record of JSON, CSV, Parquet or Arrow.

A reader yields where each record is, for messages, and its chosen fields, of any type.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from messages import InputError
from text_file import MAX_LINE_CHARS, TextFile

Values = Iterator[tuple[str, object]]
Records = Iterator[tuple[str, dict[str, object]]]

DEFAULT_FIELD = "text"
CHAT_FIELDS = (["messages"], ["prompt", "completion"])

MAX_JSON_CHARS = 1 << 30
MAX_NAMED_FIELDS = 30
BATCH_ROWS = 256
DELIMITERS = ",\t;|"
AS_TEXT = "If the file is prose, pass --as_text"
JSON_SPACE = re.compile(r"[ \t\n]*")


def require_field(where: str, field: str, fields: Collection[str], advice: str = "") -> None:
    count = sum(name == field for name in fields)
    if count > 1:
        raise InputError(f'{where} has {count} fields named "{field}"')
    if count == 0:
        names = [f'"{name:.60}"' for name in itertools.islice(fields, MAX_NAMED_FIELDS)]
        listed = ", ".join(names + ["..."] * (len(fields) > len(names))) or "none"
        raise InputError(
            f'{where} has no field "{field}"; choose one with --field. It has {listed}{advice}'
        )


def choose_fields(where: str, field: str, fields: Collection[str], advice: str = "") -> list[str]:
    """`field`, or a conversation's where the default is absent; and then any "tools"."""
    chosen = [field]
    if field == DEFAULT_FIELD and field not in fields:
        chosen = next((names for names in CHAT_FIELDS if set(names) <= set(fields)), chosen)
        advice = f'. A conversation needs "messages", or "prompt" and "completion"{advice}'
    for name in chosen:
        require_field(where, name, fields, advice)
    return chosen + ["tools"] * ("tools" in fields and field != "tools")


def json_fields(where: str, record: object, field: str) -> dict[str, object]:
    if isinstance(record, str):
        return {field: record}
    if not isinstance(record, dict):
        raise InputError(f"{where}: a record must be a JSON object or a string. {AS_TEXT}")
    return {name: record[name] for name in choose_fields(where, field, record)}


def invalid_json(name: str, line: int, error: Exception) -> InputError:
    reason = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return InputError(f"{name}:{line} is not valid JSON: {reason}. {AS_TEXT}")


def json_lines(name: str, lines: Iterable[tuple[int, str]]) -> Values:
    for number, line in lines:
        # Files that were joined with `cat` keep their byte-order marks.
        if line := line.removeprefix("\ufeff").rstrip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise invalid_json(name, number, error) from error
            yield f"{name}:{number}", record


def json_document(name: str, text: str) -> Values:
    """An array, or records in a row. They are parsed one by one, so that each has its line."""

    def after_space(position: int) -> int:
        space = JSON_SPACE.match(text, position)
        return space.end() if space else position

    decoder = json.JSONDecoder()
    line, counted, at = 1, 0, after_space(0)
    in_array = text.startswith("[", at)
    at = after_space(at + in_array)
    try:
        while not text.startswith("]", at) if in_array else at < len(text):
            line, counted = line + text.count("\n", counted, at), at
            record, end = decoder.raw_decode(text, at)
            yield f"{name}:{line}", record
            at = after_space(end)
            if in_array and text.startswith(",", at):
                at = after_space(at + 1)
            elif in_array and not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if in_array and (at := after_space(at + 1)) < len(text):
            raise json.JSONDecodeError("More follows the array of records", text, at)
    except (ValueError, RecursionError) as error:
        raise invalid_json(name, getattr(error, "lineno", line), error) from error


def read_json(file: TextFile, field: str) -> Records:
    """JSON Lines are streamed. An array, or records that span lines, is read whole."""
    lines = itertools.dropwhile(lambda line: line[1].isspace(), enumerate(file.lines(), 1))
    number, first = next(lines, (1, ""))
    lines_again = itertools.chain([(number, first)], lines)
    if first.lstrip().startswith("[") or first.rstrip().endswith(("{", "[", ",")):
        text = io.StringIO()
        text.write("\n" * (number - 1))
        for _, line in lines_again:
            text.write(line)
            if text.tell() > MAX_JSON_CHARS:
                raise InputError(
                    f"{file.name} has over {MAX_JSON_CHARS:,} characters; convert it to JSON Lines"
                )
        records = json_document(file.name, text.getvalue())
        text.close()
    else:
        records = json_lines(file.name, lines_again)
    for where, record in records:
        yield where, json_fields(where, record, field)


def first_rows(head: str, delimiter: str) -> list[list[str]]:
    csv.field_size_limit(MAX_LINE_CHARS)
    rows = filter(any, csv.reader(io.StringIO(head), delimiter=delimiter))
    return list(itertools.islice(rows, 20))


def read_csv(file: TextFile, field: str) -> Records:
    """The first row names the fields, and so shows the delimiter."""

    def fit(delimiter: str) -> tuple[bool, int]:
        names = [name.strip() for row in first_rows(file.head, delimiter)[:1] for name in row]
        return field in names, len(names)

    reader = csv.reader(file.lines(), delimiter=max(DELIMITERS, key=fit), strict=True)
    header: list[str] = []
    where = f"{file.name}:1"
    try:
        for row in reader:
            is_blank = not "".join(row).strip()
            if not is_blank and not header:
                header = [name.strip() for name in row]
                chosen = choose_fields(where, field, header, f". {AS_TEXT}")
            elif not is_blank:
                if len(row) != len(header):
                    widths = f"a width of {len(row)}, and the header of {len(header)}"
                    raise InputError(f"{where} has {widths}. {AS_TEXT}")
                yield where, {name: row[header.index(name)] for name in chosen}
            where = f"{file.name}:{reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{where} is not valid CSV: {error}. {AS_TEXT}") from error


def without_nulls(value: object) -> object:
    """A column gives each of its objects, such as a tool's arguments, the keys that any has."""
    if isinstance(value, list):
        return [without_nulls(each) for each in value]
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return value


def read_columns(name: str, stream: io.BufferedReader, kind: str, field: str) -> Records:
    """`kind` is "Parquet", "Arrow" or "Arrow stream". Rows count from 1."""
    import pyarrow.ipc
    import pyarrow.parquet

    if kind != "Arrow stream" and not stream.seekable():
        raise InputError(f"{name} is {kind}, which must be a plain file")
    row = 1
    batches: Iterable[Any]
    try:
        if kind == "Parquet":
            file = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
            schema = file.schema_arrow
            batches = file.iter_batches(
                BATCH_ROWS, columns=choose_fields(name, field, schema.names)
            )
        elif kind == "Arrow":
            file = pyarrow.ipc.open_file(stream)
            schema, batches = file.schema, map(file.get_batch, range(file.num_record_batches))
        else:
            file = pyarrow.ipc.open_stream(stream)
            schema, batches = file.schema, file
        chosen = choose_fields(name, field, schema.names)
        for batch in batches:
            columns = batch.select(chosen)
            columns.validate(full=True)  # Reading trusts a damaged file's offsets.
            for values in zip(*columns.columns, strict=True):
                cells = (without_nulls(value.as_py()) for value in values)
                yield f"{name}, row {row}", dict(zip(chosen, cells, strict=True))
                row += 1
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{name} cannot be read as {kind} from row {row} on: {error}") from error
