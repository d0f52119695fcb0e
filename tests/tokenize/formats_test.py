"""Each form of a data set gives its documents, or an error with the place and the cause."""

import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
import zipfile
from unittest import mock

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from tool_case import LETTERS, ToolCase

AB_C = [1, 3, 4, 2, 1, 5, 2]
RECORDS = [{"id": 1, "text": "ab"}, {"id": 2, "text": "c"}]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
ARRAY = json.dumps(RECORDS).encode()
CSV = b"id,text\n1,ab\n2,c\n"


def columns(writer, **values):
    """With one row in each batch."""
    table, file = pyarrow.table(values), io.BytesIO()
    with writer(file, table.schema) as opened:
        opened.write_table(table, 1)
    return file.getvalue()


def parquet(**values):
    return columns(pyarrow.parquet.ParquetWriter, **values)


def zstandard(contents):
    return pyarrow.compress(contents, "zstd", asbytes=True)


class FormatsTest(ToolCase):
    def assert_all_read(self, files, *flags):
        for name, contents in files.items():
            with self.subTest(name):
                self.assertEqual(self.tokens({name: contents}, *flags), AB_C)

    def assert_all_refused(self, cases):
        for name, contents, reason in cases:
            with self.subTest(name):
                self.assert_refused({name: contents}, name + reason)

    def test_json_is_read_as_records_under_any_name(self):
        for name in ["a.json", "a.jsonl", "a.ndjson", "A.JSONL", "a.txt", "a", "a.jsonl.1"]:
            self.assert_all_read({f"lines {name}": LINES, f"array {name}": ARRAY})

    def test_json_is_read_in_any_layout(self):
        layouts = {
            "indented": json.dumps(RECORDS, indent=2),
            "as jq prints": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
            "strings": '["ab", "c"]',
            "as Windows saves": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n"),
            "joined": LINES.replace(b"{", b"\xef\xbb\xbf{"),
            "gaps": b'\n \n{"text": ""}\n' + LINES.replace(b"\n", b"\n\n").rstrip(),
            "long": json.dumps([{"id": "x" * 100_000, "text": "ab"}, RECORDS[1]]),
            "long lines": b'{"text": "", "id": "' + b"x" * 100_000 + b'"}\n' + LINES,
        }
        self.assert_all_read(layouts)

    def test_compressed_files_are_read(self):
        self.assert_all_read(
            {
                "a.jsonl.gz": gzip.compress(LINES),
                "A.JSON.GZ": gzip.compress(ARRAY),
                "a.csv.gz": gzip.compress(b"text\nab\nc\n"),
                "two members": gzip.compress(LINES[:9]) + gzip.compress(LINES[9:]),
                "unpacked by a browser.jsonl.gz": LINES,
                "a.jsonl.bz2": bz2.compress(LINES),
                "a.jsonl.xz": lzma.compress(LINES),
                "a.jsonl.zst": zstandard(LINES[:9]) + zstandard(LINES[9:]),
            }
        )
        self.assertEqual(self.tokens({"a.txt.gz": gzip.compress(b"abc")}), [1, 3, 4, 5, 2])

    def test_tables_are_read(self):
        self.assert_all_read(
            {
                "a.parquet": parquet(id=[1, 2], text=["ab", "c"]),
                "no suffix": parquet(text=pyarrow.array(["ab", "c"], pyarrow.large_string())),
                "a.parquet.gz": gzip.compress(parquet(text=["ab", "c"])),
                "a.feather": columns(pyarrow.ipc.new_file, text=["ab", "c"]),
                "a.arrow": columns(pyarrow.ipc.new_stream, text=["ab", "c"]),
                "a.csv": CSV + b"  \n",
                "csv.txt": CSV,
                "from pandas": ",Unnamed: 0,text\n0,0,ab\n1,1,c\n",
                "from Excel.csv": '\ufeffid;text\r\n"1;\r\n2";"ab"\r\n;\r\n2;c\r\n',
                "a.tsv": CSV.replace(b",", b"\t"),
            }
        )

    def test_field_chooses_the_column_and_an_error_lists_the_choices(self):
        files = {
            "a.jsonl": LINES.replace(b"text", b"body"),
            "a.json": ARRAY.replace(b"text", b"body"),
            "csv.txt": CSV.replace(b"text", b"body"),
            "a.parquet": parquet(id=[1, 2], body=["ab", "c"]),
        }
        self.assert_all_read(files, "--field=body")
        for name, contents in files.items():
            reason = 'has no field "text"; choose one with --field. It has "id", "body"'
            self.assert_refused({name: contents}, reason)

    def test_a_pipe_is_read(self):
        reader, writer = os.pipe()
        self.addCleanup(os.close, reader)
        os.write(writer, gzip.compress(LINES))
        os.close(writer)
        self.assertEqual(self.tokens({}, f"/dev/fd/{reader}"), AB_C)

    def test_prose_that_resembles_data_is_one_document(self):
        for text in [
            "[1] a cab\n[2] a back\n",
            "[1]\nA cab.\n",
            "[Act one]\nA cab.",
            '["A cab," said Bach.]',
            "{name} has a cab",
            '{"a": 1} is an object.',
            '"A cab."\n"Back."\n',
            "Well, a cab\nOh, a back\n",
            "\tcab\n\tback\n",
            "PAR1 and BZh9",
        ]:
            with self.subTest(text):
                expected = [1, *(LETTERS.get(character, 0) for character in text), 2]
                self.assertEqual(self.tokens({"a.txt": text}), expected)

    def test_as_text_makes_prose_of_data(self):
        self.assertEqual(self.tokens({"a.json": '["a"]'}, "--as_text"), [1, 0, 0, 3, 0, 0, 2])

    def test_prose_loses_its_byte_order_mark_and_carriage_returns(self):
        self.assertEqual(self.tokens({"a.txt": "\ufeffa\r\nb"}), [1, 3, 0, 4, 2])

    def test_a_bad_record_is_refused_with_its_line(self):
        self.assert_all_refused(
            [
                ("null.jsonl", LINES + b'\n{"text": null}', ':4: the field "text" is null'),
                ("list.json", '\n[\n"a",\n{"text":\n[]}]', ':4: the field "text" is a list'),
                ("other.jsonl", LINES + b'{"body": "a"}', ':3 has no field "text"'),
                ("wrapped.json", json.dumps({"data": RECORDS}, indent=1), ":1 has no field"),
                ("half.jsonl", '{"text": "\\ud83d"}', ":1 has half of a surrogate pair"),
                ("late.jsonl", LINES * 2000 + b"{", ":4001 is not valid JSON"),
                ("deep.jsonl", "[" * 100_000, ":1 is not valid JSON: it is nested too deeply"),
                ("comma.json", '["a"\n"b"]', ":2 is not valid JSON: Expecting ',' or ']'"),
                ("arrays.jsonl", '["a"]\n["b"]', ":2 is not valid JSON: More follows"),
                ("prose.json", "a cab", ":1 is not valid JSON"),
                ("wide.csv", 'text\n"a\nb"\na,b\n', ":4 has a width of 2, and the header of 1"),
                ("quote.csv", 'text\na\n"b\nc\n', ":3 is not valid CSV"),
                ("twice.csv", "text,text\na,b", ':1 has 2 fields named "text"'),
                ("null.parquet", parquet(text=["a", None]), ', row 2: the field "text" is null'),
                ("number.parquet", parquet(text=[1]), ', row 1: the field "text" is a number'),
            ]
        )

    def test_damaged_or_unknown_data_is_never_taken_for_prose(self):
        archive, tar = io.BytesIO(), io.BytesIO()
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr("a.jsonl", LINES)
        with tarfile.open(fileobj=tar, mode="w:gz") as file:
            file.addfile(tarfile.TarInfo("a.jsonl"))
        self.assert_all_refused(
            [
                ("cut lines", LINES[:-4], ":2 is not valid JSON"),
                ("cut array", ARRAY[:-1], ":1 is not valid JSON"),
                ("no start", LINES[12:] + LINES, ":1 is not valid JSON"),
                ("printed by Python", str(RECORDS), ":1 is not valid JSON"),
                ("ids", "[1, 2]\n[3]\n", ":1: a record must be a JSON object or a string"),
                ("many ids", str([1] * 50_000), ":1: a record must be"),
                ("pairs", "A cab.\tBack!\n" * 3, ':1 has no field "text"'),
                ("a.zip", archive.getvalue(), " is a zip file"),
                ("a.tgz", tar.getvalue(), " is a tar file"),
                ("a.yaml", "- text: ab", " is YAML"),
                ("dump", '<?xml version="1.0"?><a/>', " is XML"),
                ("cut.parquet", parquet(text=["a"])[:-9], " cannot be read as Parquet"),
                ("prose.parquet", "a cab and a back", " cannot be read as Parquet"),
                ("lfs.parquet", "version https://git-lfs.github.com/spec/v1\n", " is a Git LFS"),
                ("latin.txt", b"a\n" * 50_000 + b"caf\xe9", ":50001 is not UTF-8 text"),
                ("wide.jsonl", LINES.decode().encode("utf-16"), ":1 is not UTF-8 text"),
                ("unmarked.txt", "ab".encode("utf-16-le"), ":1 is not UTF-8 text"),
            ]
        )

    def test_a_compressed_file_that_is_cut_short_is_refused(self):
        for compress in [gzip.compress, bz2.compress, lzma.compress, zstandard]:
            for contents in [LINES, b"a cab\n" * 30_000]:
                with self.subTest(compress.__module__, size=len(contents)):
                    self.assert_refused({"a": compress(contents)[:-5]}, "a: it is cut short")

    def test_limits_are_named(self):
        with mock.patch("records.MAX_JSON_CHARS", 20):
            self.assert_refused({"a": ARRAY}, "a has over 20 characters; convert it to JSON Lines")
        with mock.patch("text_file.MAX_LINE_CHARS", 70_000):
            self.assert_refused({"a": LINES + b" " * 200_000}, "a:3 reaches 70,000 characters")
