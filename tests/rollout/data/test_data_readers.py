import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassloop.errors import UserError
from glassloop.rollout.data.disk.scratch import Scratch
from glassloop.rollout.data.packed import MAX_ROW, PackedRows, pack
from glassloop.rollout.data.readers import read_rows

ROWS = [
    {"question": "Janet’s café sells 3 pies, at €2; how much?", "answer": "007"},
    {"question": 'Say "hello".\nThen stop.', "answer": "12345678901234567890123"},
    {"question": "What is left?", "answer": ""},
]


def as_table(rows, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")

    def read(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(folder / name))

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("name", "write"), [("a.jsonl", as_lines), ("a.csv", as_table)])
def test_encodings_and_line_ends(read, name, write, encoding, newline):
    assert read(name, write(ROWS).replace("\n", newline).encode(encoding)) == ROWS


def test_ascii_in_utf16_without_a_mark_is_not_taken_for_utf8(read):
    assert read("a.csv", as_table(ROWS[1:]).encode("utf-16-le")) == ROWS[1:]


def test_windows_1252_full_of_symbols(read):
    rows = [{"prompt": f"{n}×8", "answer": str(8 * n)} for n in range(30)]
    assert read("a.csv", as_table(rows).encode("cp1252")) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["½+¼", "∑∫√∞", "Ã©", "+-*/<>=", "# coding: cp1252 é"])
def test_short_texts_full_of_symbols_are_not_taken_for_another_encoding(read, text, encoding):
    rows = [{"prompt": text, "answer": "0"}]
    assert read("a.csv", as_table(rows).encode(encoding)) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["Ann has {n} pies and eats 2. How many are left?", r"Find $\frac{{{n}}}{{x^2}}$."]
)
def test_a_long_file_whose_last_rows_reveal_its_encoding(read, text, encoding):
    rows = [{"question": text.format(n=n), "answer": str(n)} for n in range(3000)] + ROWS
    assert read("a.jsonl", as_lines(rows).encode(encoding)) == rows


def test_only_a_guessed_encoding_is_warned_of(read, caplog):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        read("a.csv", as_table(ROWS).encode(encoding))
    assert [record.args[1] for record in caplog.records] == ["cp1252"]


@pytest.mark.parametrize("text", ['{"a": "1"}\n{"a": "2', 'a,b\n1,\n"2'])
def test_only_the_last_line_of_a_growing_log_may_be_unfinished(tmp_path, text):
    (path := tmp_path / "log").write_text(text)
    assert [row["a"] for row in read_rows(path, growing=True)] == ["1"]
    with pytest.raises(UserError, match="log, line"):
        list(read_rows(path))
    path.write_text(text + "\n")
    with pytest.raises(UserError, match="log, line"):
        list(read_rows(path, growing=True))


SAVED = {
    "array.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": as_lines(ROWS),
    "lines.txt": as_lines(ROWS),
    "blank_lines.jsonl": "\n" + as_lines(ROWS).replace("\n", "\n \n"),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "joined.jsonl": as_lines(ROWS[:1]) + "\ufeff" + as_lines(ROWS[1:]),
    "wrapped.json": json.dumps({"data": ROWS}),
    "semicolons.csv": as_table(ROWS, ";"),
    "tabs.csv": as_table(ROWS, "\t"),
    "commas.tsv": as_table(ROWS),
    "excel_hint.csv": "sep=;\n" + as_table(ROWS, ";"),
    "title.csv": "Exported on Monday, by Ann\n\n" + as_table(ROWS),
    "padded_title.csv": "Week 3;\n;\n" + as_table(ROWS, ";") + ";\n",
    "joined.csv": as_table(ROWS[:1]) + "\ufeff" + as_table(ROWS[1:]),
}


@pytest.mark.parametrize("name", SAVED)
def test_ways_of_saving(read, name):
    assert read(name, SAVED[name]) == ROWS


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ('q, a\nOne, "2, 3"\n', {"q": "One", "a": "2, 3"}),
        ("Week 3\nq;a\nOne, two, three;4\n", {"q": "One, two, three", "a": "4"}),
        ("prompt\nFirst; then | last\n", {"prompt": "First; then | last"}),
        (",response,\n0,yes,\n", {"column_1": "0", "response": "yes"}),
        ("prompt,answer\n" + "x" * 200_000 + ",1\n", {"prompt": "x" * 200_000, "answer": "1"}),
    ],
    ids=["spaces", "unfamiliar names", "one column", "unnamed columns", "long cell"],
)
def test_table_shapes(read, text, row):
    assert read("a.csv", text) == [row]


def test_json_keeps_long_integers_and_line_separators(read):
    text = f'{{"a": {10**30 + 1}, "b": {"7" * 5000}, "c": "x\u2028y\x85z"}}'
    assert read("a.jsonl", text) == [{"a": 10**30 + 1, "b": "7" * 5000, "c": "x\u2028y\x85z"}]


def test_parquet_is_known_by_its_content_and_keeps_nested_columns(tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": "Hi"}], "info": {"n": n}} for n in (None, 2**62)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows")
    assert list(read_rows(tmp_path / "rows")) == rows


def zipped(*contents):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"set/{number}", content)
    return out.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_compressed_file_is_read_whole_or_refused(read, suffix):
    packed = PACKERS[suffix](as_lines(ROWS).encode())
    assert read(f"a.jsonl.{suffix}", packed) == read("no_suffix", packed) == ROWS
    assert read(f"a.tsv.{suffix}", PACKERS[suffix](as_table(ROWS, "\t").encode())) == ROWS
    for cut in (1, len(packed) // 2):
        with pytest.raises(UserError, match=r"cannot be unpacked|is an archive"):
            read(f"a.jsonl.{suffix}", packed[:-cut])


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files_and_streams(read, writer):
    table = pa.Table.from_pylist(ROWS * 20)
    with writer(out := io.BytesIO(), table.schema) as file:
        file.write_table(table, 7)
    assert read("a.arrow", out.getvalue()) == read("rows", out.getvalue()) == ROWS * 20
    with pytest.raises(UserError, match="not a whole Arrow file"):
        read("a.arrow", out.getvalue()[:-100])


def test_a_parquet_batch_of_the_largest_rows_fits_in_arrows_2_gib(tmp_path):
    """The whole batch is decoded before its first row comes, which shows in Arrow's memory."""
    size = 50_000
    rows = [{"tests": {"input": "x" * size}}] * 200
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    before, found = pa.total_allocated_bytes(), read_rows(tmp_path / "a.parquet")
    first = next(found)
    assert 0 < (pa.total_allocated_bytes() - before) / size * MAX_ROW < 2**31
    assert [first, *found] == rows


def test_a_tsv_without_quoting_keeps_every_row(read, caplog):
    questions = ['"Half of 8?', "2 + 3?", 'How long is 5"', '"Hi" has how many letters?']
    text = "Week 3\nquestion\tanswer\n" + "".join(f"{question}\t4\n" for question in questions)
    assert [row["question"] for row in read("a.tsv", text)] == questions
    assert "a.tsv, line 3" in caplog.text


@pytest.mark.parametrize(("cell", "delimiter"), [("Yes,\nor no", ","), ("if x:\n\ty()", "\t")])
def test_a_quoted_cell_whose_lines_could_be_rows_is_kept_with_a_warning(
    read, caplog, cell, delimiter
):
    row = {"prompt": cell, "id": "1"} if delimiter == "," else {"id": "1", "prompt": cell}
    assert read("a.csv", as_table([row], delimiter)) == [row] and "a.csv, line 2" in caplog.text


BROKEN = {
    "two.zip": (zipped("a", "b"), "archive or a workbook"),
    "set.tar.gz": (gzip.compress(tarfile.TarInfo("a").tobuf()), "archive or a workbook"),
    "empty.jsonl": ("", "has no rows"),
    "empty.json": ("[]", "has no rows"),
    "blank.csv": ("\n \n", "has no rows"),
    "header.csv": ("prompt,answer\n", "has no rows"),
    "cut.jsonl": ('{"a": 1}\n\n{"a": 2\n{"a": 3}\n', "line 3: the JSON that starts here"),
    "cut.json": ('[\n{"a": 1},\n{"a": 2}', "broken at line 3"),
    "scalar.jsonl": ('{"a": 1}\n"text"\n', "line 2: the value is not an object"),
    "strings.json": ('[{"a": 1}, "text"]', "item 2 of the array"),
    "deep.jsonl": ('{"a":' * 101 + "1" + "}" * 101, "line 1: JSON over 100 levels"),
    "deeper.jsonl": ("[" * 100_000, "over 100 levels"),
    "wide.csv": ('prompt,answer\n"a\nb",1\nOne, two,3\n', "line 4: the row has 3 cell"),
    "narrow.csv": ("prompt,answer\na,1\nTotal\n", "line 3: the row has 1 cell"),
    "quote.csv": ('prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quoted cell is not closed"),
    "twice.csv": ("prompt,answer,answer\na,1,2\n", "line 1: the header has 'answer' more"),
    "mixed.jsonl": ('{"a": "é"}\n'.encode() + b'{"a": "\xe9"}\n', "line 2: the text is damaged"),
    "gbk.csv": ("prompt\n小明有三个苹果\n".encode("gbk"), "line 2: .* is not UTF-8"),
    "cut.parquet": (b"PAR1\x15\x04", "not a whole Parquet file"),
    "book.xlsx": (b"PK\x03\x04\x14\x00", "archive or a workbook"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_cause(read, name):
    content, cause = BROKEN[name]
    with pytest.raises(UserError, match=f"{re.escape(name)}.*{cause}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": "%s"}', 2),
        ("a.json", '[{"a": 1},\n\n{"a": ["%s"]}]', 3),
        ("a.csv", "prompt\n%s\n", 2),
        ("late.csv", "prompt\n" + "a\n" * 60 + "%s\n", 62),
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_row_over_the_limit_is_refused(read, name, text, line):
    with pytest.raises(UserError, match=f"{name}, line {line}: .*is over 64 MiB"):
        read(name, text % ("x" * (MAX_ROW + 1)))


def packed(rows):
    return PackedRows(scratch := Scratch(), pack("a", rows, scratch))


def test_the_limit_is_for_a_row_and_not_its_file(read):
    rows = [{"prompt": letter * (MAX_ROW // 2)} for letter in "abc"]
    for content in (rows, {"data": rows}):
        assert list(packed(read("a.json", json.dumps(content)))) == rows
    with pytest.raises(UserError, match="a, row 2: the row is over 64 MiB"):
        packed([{"a": 1}, rows[0] | {"b": "z" * MAX_ROW}])


def test_a_missing_file_and_a_folder(tmp_path):
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(UserError, match=r"does not exist\. Did you mean train\.jsonl"):
        list(read_rows(tmp_path / "trian.jsonl"))
    with pytest.raises(UserError, match="Is a directory"):
        list(read_rows(tmp_path))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
CELLS = st.text(st.sampled_from(',;\t|"\n 0') | st.characters(categories=["L", "P", "S", "Z"]))


@given(
    rows=st.lists(st.fixed_dictionaries({"response": st.text(), "answer": VALUES}), min_size=1),
    write=st.sampled_from([as_lines, json.dumps]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_json_round_trip(read, rows, write, encoding):
    assert read("a.jsonl", write(rows).encode(encoding)) == rows


@given(
    rows=st.lists(st.fixed_dictionaries({"response": st.text(), "answer": VALUES}), min_size=1),
    indent=st.sampled_from([None, 1]),
    damage=st.tuples(st.integers(2, 500), st.sampled_from(["", ",", '"', "]", "\n"])),
)
def test_a_damaged_array_is_read_or_refused_as_the_json_library_does(read, rows, indent, damage):
    text = json.dumps(rows, indent=indent)
    at = 2 + damage[0] % (len(text) - 2)
    text = text[:at] + damage[1] + text[at + 1 :]
    try:
        expected = json.loads(text)
    except json.JSONDecodeError:
        with pytest.raises(UserError, match=r"a\.jsonl, line \d+: "):
            read("a.jsonl", text)
    else:
        assert read("a.jsonl", text) == expected


@given(
    rows=st.lists(
        st.fixed_dictionaries({"response": CELLS.filter(str.strip), "answer": CELLS}), min_size=1
    ),
    delimiter=st.sampled_from(",;\t|"),
    title=st.sampled_from(["", "Results, part one; week 3\n\n"]),
)
def test_table_round_trip(read, rows, delimiter, title):
    assert read("a.csv", title + as_table(rows, delimiter)) == rows
