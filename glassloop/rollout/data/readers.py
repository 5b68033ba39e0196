"""Reads the rows of a JSON Lines, JSON, Parquet, Arrow, CSV or TSV file, compressed or not."""

import bz2
import gzip
import io
import json
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from glassloop.decoding import decode
from glassloop.errors import LineError, UserError, did_you_mean
from glassloop.rollout.data.columns import DataRow
from glassloop.rollout.data.json_rows import json_rows
from glassloop.rollout.data.tables import table_rows

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
ARROW_SUFFIXES = (".arrow", ".feather")
DATA_SUFFIXES = (*JSON_SUFFIXES, *ARROW_SUFFIXES, ".csv", ".tsv", ".parquet")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
FORMATS = "JSON Lines, JSON, Parquet, Arrow, CSV or TSV"
ZIP, TAR = b"PK\x03\x04", (b"ustar\0", b"ustar  \0")
BATCH_ROWS = 16  # Arrow holds 2 GiB of text in a batch, and a row may have 64 MiB


def read_rows(path: Path, growing: bool = False) -> Iterator[DataRow]:
    """Load the whole file, and parse its rows one by one. Its content outranks its suffix.

    A `growing` file is a log that is still being written, so its last line may be unfinished.
    """
    data, suffix, text = _read_bytes(path), unpacked_name(path).suffix.lower(), ""
    if data.startswith(b"PAR1") or suffix == ".parquet":
        rows = _columnar_rows(path, data, "Parquet")
    elif data.startswith((b"ARROW1", b"\xff\xff\xff\xff")) or suffix in ARROW_SUFFIXES:
        rows = _columnar_rows(path, data, "Arrow")
    else:
        text = decode(path, data)
        is_json = re.match(r'\s*[\[{]\s*["{\]]', text) or suffix in JSON_SUFFIXES
        rows = json_rows(path, text) if is_json else table_rows(path, text, suffix == ".tsv")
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


def unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def batch_rows(batches: Iterable[Any]) -> Iterator[DataRow]:
    """The rows of Arrow batches or tables that share one schema."""
    types = None
    for batch in batches:
        if types is None:
            types = dict(zip(batch.schema.names, batch.schema.types, strict=True))
            # Asking for maps as dicts slows the conversion of every other column too.
            maps = "lossy" if "map<" in str(types) else None
            # The `datasets` library stores a field of mixed types as JSON, so a text gains quotes.
            is_theirs = b"huggingface" in (batch.schema.metadata or {})
            encoded = [name for name in types if is_theirs and "arrow.json" in str(types[name])]
        for row in batch.to_pylist(maps_as_pydicts=maps):
            for name in encoded:
                row[name] = _from_json(row[name], types[name])
            yield row


def _from_json(value: Any, kind: Any) -> Any:
    """Decode each part of the value that the Arrow type `kind` marks as JSON."""
    if isinstance(value, list):
        return [_from_json(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _from_json(value[field.name], field.type) for field in kind.fields}
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError):
            return json.loads(value)
    return value


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise missing_file(path) from None
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}. Name a readable {FORMATS} file."
        ) from None
    try:
        data = next((undo(data) for mark, undo in UNPACKERS.items() if data.startswith(mark)), data)
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"{path} cannot be unpacked: {error}. Write or download it again."
        ) from None
    if data.startswith((ZIP, b"\xd0\xcf\x11\xe0")) or data.startswith(TAR, 257):
        raise UserError(f"{path} is an archive or a workbook. Unpack it, or save it as {FORMATS}.")
    if data.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer. Fetch the data with `git lfs pull`.")
    return data


def _unzstd(data: bytes) -> bytes:
    import pyarrow

    return pyarrow.CompressedInputStream(pyarrow.BufferReader(data), "zstd").read()


def _unzip(data: bytes) -> bytes:
    """The archive's only file. An archive of several, such as a workbook, stays as it is."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
        if len(names) == 1:
            return archive.read(names[0])
    return data


UNPACKERS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
    b"\x28\xb5\x2f\xfd": _unzstd,
    ZIP: _unzip,
}


def _columnar_rows(path: Path, data: bytes, kind: str) -> Iterator[DataRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        source = pyarrow.BufferReader(data)
        if kind == "Parquet":
            batches = pyarrow.parquet.ParquetFile(source).iter_batches(
                BATCH_ROWS, use_threads=False
            )
        else:
            reader = (
                pyarrow.ipc.open_file if data.startswith(b"ARROW1") else pyarrow.ipc.open_stream
            )
            batches = reader(source).read_all().to_batches(BATCH_ROWS)
        yield from batch_rows(batches)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(
            f"{path} is not a whole {kind} file: {error} Write or download it again."
        ) from None
