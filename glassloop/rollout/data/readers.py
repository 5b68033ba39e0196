"""A file's rows, whether it is JSON Lines, JSON, Parquet or a delimited table."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.data.json_rows import CHUNK, json_rows
from glassloop.rollout.data.packed import Row
from glassloop.rollout.data.tables import table_rows

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
FORMATS = "JSON Lines, JSON, Parquet, CSV or TSV"
WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
PACKED = (b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xd0\xcf\x11\xe0")  # zip, gz, zst, xls


def read_rows(path: Path, growing: bool = False) -> list[Row]:
    return list(stream_rows(path, growing))


def stream_rows(path: Path, growing: bool = False) -> Iterator[Row]:
    """Every row of a file, at least one. The content decides the format before the name does.

    A `growing` file is a log, whose last line may be only half written.
    """
    data, suffix = _read(path), path.suffix.lower()
    if data.startswith(b"PAR1") or suffix == ".parquet":
        file, rows = None, _parquet_rows(path, data)
    else:
        file = io.TextIOWrapper(io.BytesIO(data), _encoding(path, data))  # CRLF becomes LF
        is_json = re.match(r'\s*[\[{]\s*["{\]]', file.read(CHUNK)) or suffix in JSON_SUFFIXES
        file.seek(0)
        rows = json_rows(path, file) if is_json else table_rows(path, file)
    if (first := next(rows, None)) is None:
        raise UserError(f"{path} has no rows. Add some, or name another file.")
    yield first
    try:
        yield from rows
    except UserError as error:
        if not (growing and file):
            raise
        file.seek(0)
        last = f"{path}, line {file.read().count(chr(10)) + 1}:"
        if not str(error).startswith(last):
            raise
        log.warning("%s it is unfinished, and left out.", last)


def missing_file(path: Path) -> UserError:
    """The error for a file that is not there, with the nearest name in its folder."""
    near = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
    where = "" if path.is_absolute() else f", which starts from {Path.cwd()}"
    return UserError(f"{path} does not exist.{near} Check the path{where}.")


def _read(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise missing_file(path) from None
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}. Name a readable {FORMATS} file."
        ) from None
    if data.startswith(PACKED):
        raise UserError(f"{path} is an archive or a workbook. Unpack it, or save it as {FORMATS}.")
    if data.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer. Fetch the data with `git lfs pull`.")
    return data


def _encoding(path: Path, data: bytes) -> str:
    # UTF-16 without its mark can be valid UTF-8.
    bad_at = 0 if b"\0" in data[:8] else _end_of_utf8(data)
    if bad_at == len(data):
        return "utf-8-sig"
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
    return match.encoding


def _end_of_utf8(data: bytes) -> int:
    """In pieces: the whole text could take four times the file's size."""
    done = 0
    try:
        while done < len(data):
            end = done + CHUNK
            done += codecs.utf_8_decode(data[done:end], "strict", end >= len(data))[1]
    except UnicodeDecodeError as error:
        return done + error.start
    return done


def _parquet_rows(path: Path, data: bytes) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        # Asking for maps as dicts slows the conversion of every other column too.
        maps = "lossy" if any("map<" in str(kind) for kind in file.schema_arrow.types) else None
        for batch in file.iter_batches(1024):
            yield from batch.to_pylist(maps_as_pydicts=maps)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(
            f"{path} is not a whole Parquet file: {error} Write or download it again."
        ) from None
