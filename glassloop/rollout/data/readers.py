"""Reads the rows of a JSON Lines, JSON, Parquet, CSV or TSV file."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from glassloop.decoding import decode
from glassloop.errors import LineError, UserError, did_you_mean
from glassloop.rollout.data.columns import DataRow
from glassloop.rollout.data.json_rows import json_rows
from glassloop.rollout.data.tables import table_rows

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
FORMATS = "JSON Lines, JSON, Parquet, CSV or TSV"
ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xd0\xcf\x11\xe0")  # zip gz zst xls


def read_rows(path: Path, growing: bool = False) -> Iterator[DataRow]:
    """Load the whole file, and parse its rows one by one. Its content outranks its suffix.

    A `growing` file is a log that is still being written, so its last line may be unfinished.
    """
    data, suffix, text = _read_bytes(path), path.suffix.lower(), ""
    if data.startswith(b"PAR1") or suffix == ".parquet":
        rows = _parquet_rows(path, data)
    else:
        text = decode(path, data)
        is_json = re.match(r'\s*[\[{]\s*["{\]]', text) or suffix in JSON_SUFFIXES
        rows = json_rows(path, text) if is_json else table_rows(path, text)
    del data  # a large file should not stay in memory as both bytes and text
    if (first := next(rows, None)) is None:
        raise UserError(f"{path} has no rows. Add some, or name another file.")
    yield first
    try:
        yield from rows
    except LineError as error:
        if not (growing and error.line == text.count("\n") + 1):
            raise
        log.warning("%s, line %d: this last line is unfinished, and is left out.", path, error.line)


def missing_file(path: Path) -> UserError:
    """The error for a file that is not there, with the nearest name in its folder."""
    near = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
    where = "" if path.is_absolute() else f", which is relative to {Path.cwd()}"
    return UserError(f"{path} does not exist.{near} Check the path{where}.")


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise missing_file(path) from None
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}. Name a readable {FORMATS} file."
        ) from None
    if data.startswith(ARCHIVES):
        raise UserError(f"{path} is an archive or a workbook. Unpack it, or save it as {FORMATS}.")
    if data.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer. Fetch the data with `git lfs pull`.")
    return data


def _parquet_rows(path: Path, data: bytes) -> Iterator[DataRow]:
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
