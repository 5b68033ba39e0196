"""A file's rows, whether it is JSON Lines, JSON, Parquet or a delimited table."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.data.tables import table_rows

log = logging.getLogger(__name__)

Row = dict[str, Any]

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
FORMATS = "JSON Lines, JSON, Parquet, CSV or TSV"
WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
PACKED = (b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xd0\xcf\x11\xe0")  # zip, gz, zst, xls
WRAPPERS = ("data", "rows", "records", "examples", "items")
MAX_DEPTH = 100  # a far deeper row could not be pickled for a reward's process
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # files joined by `cat` keep their byte-order marks


def read_rows(path: Path, growing: bool = False) -> list[Row]:
    """Every row of a file, at least one. The content decides the format before the name does.

    A `growing` file is a log, whose last line may be only half written.
    """
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise missing_file(path) from None
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}. Name a readable {FORMATS} file."
        ) from None

    suffix = path.suffix.lower()
    if data.startswith(PACKED):
        raise UserError(f"{path} is an archive or a workbook. Unpack it, or save it as {FORMATS}.")
    if data.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer. Fetch the data with `git lfs pull`.")
    if data.startswith(b"PAR1") or suffix == ".parquet":
        rows = _parquet_rows(path, data)
    else:
        text = _decode(path, data)
        del data  # a large file should not be held twice while it is parsed
        is_json = re.match(r'\s*[\[{]\s*["{\]]', text) or suffix in JSON_SUFFIXES
        rows = []
        try:
            rows.extend(_json_rows(path, text) if is_json else table_rows(path, text))
        except UserError as error:
            last = f"{_place(path, text, len(text))}:"
            if not (growing and rows and str(error).startswith(last)):
                raise
            log.warning("%s it is unfinished, and left out.", last)
    if not rows:
        raise UserError(f"{path} has no rows. Add some, or name another file.")
    return rows


def missing_file(path: Path) -> UserError:
    """The error for a file that is not there, with the nearest name in its folder."""
    near = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
    where = "" if path.is_absolute() else f", which starts from {Path.cwd()}"
    return UserError(f"{path} does not exist.{near} Check the path{where}.")


def _decode(path: Path, data: bytes) -> str:
    bad_at = 0
    if b"\0" not in data[:8]:  # UTF-16 without its mark can be valid UTF-8
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            bad_at = len(data) - len(error.object) + error.start
    # Left to itself, the library confuses Windows-1252 with other code pages, and takes short
    # sums full of symbols for noise.
    encodings = WIDE_ENCODINGS if b"\0" in data else ["cp1252"]
    match = from_bytes(data, cp_isolation=encodings, threshold=0.5).best()
    # A file that starts as real UTF-8 is damaged; another encoding would garble all of it.
    if match is None or not data[:bad_at].isascii():
        line = data.count(b"\n", 0, bad_at) + 1
        raise UserError(
            f"{path}, line {line}: the text is damaged, or is not UTF-8, UTF-16 or Windows-1252. "
            f"Save it as {FORMATS} in UTF-8."
        )
    if not match.bom:
        log.warning("%s is not UTF-8; reading it as %s.", path, match.encoding)
    return str(match)


def _parquet_rows(path: Path, data: bytes) -> list[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read()
        return table.to_pylist(maps_as_pydicts="lossy")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(
            f"{path} is not a whole Parquet file: {error} Write or download it again."
        ) from None


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """One reader serves JSON and JSON Lines: a run of values, each a row or an array of rows."""
    for start, value in _json_values(path, text):
        if isinstance(value, dict) and len(value) == 1 and next(iter(value)) in WRAPPERS:
            (inner,) = value.values()
            value = inner if isinstance(inner, list) else value
        for number, row in enumerate(value if isinstance(value, list) else [value], 1):
            if not isinstance(row, dict):
                what = f"item {number} of the array" if isinstance(value, list) else "the value"
                raise UserError(
                    f"{_place(path, text, start)}: {what} is not an object. "
                    'Write each row as {"column": value, ...}.'
                )
            yield row


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(parse_int=_integer)
    end = 0
    while (gap := BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
            if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
                _check_depth(value)
        except json.JSONDecodeError as error:
            # An unfinished row is noticed on a later line, so both places are given.
            raise UserError(
                f"{_place(path, text, start)}: the JSON that starts here is broken at line "
                f"{error.lineno}, column {error.colno} ({error.msg.removesuffix(' at')}). "
                "Correct the row or remove it."
            ) from None
        except RecursionError:
            raise UserError(
                f"{_place(path, text, start)}: JSON over {MAX_DEPTH} levels deep. Flatten the row."
            ) from None
        yield start, value


def _check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits) <= 4300 else digits  # Python converts no longer ones


def _place(path: Path, text: str, offset: int) -> str:
    line = text.count("\n", 0, offset) + 1
    return f"{path}, line {line}"
