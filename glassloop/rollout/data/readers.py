"""Reads the rows of a JSON Lines, JSON, Parquet, Arrow, CSV or TSV file, compressed or not."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

from glassloop.errors import LineError, UserError
from glassloop.rollout.data.columns import DataRow
from glassloop.rollout.data.disk.data_file import DataFile
from glassloop.rollout.data.json_rows import json_rows
from glassloop.rollout.data.tables import table_rows

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
ARROW_SUFFIXES = (".arrow", ".feather")
DATA_SUFFIXES = (*JSON_SUFFIXES, *ARROW_SUFFIXES, ".csv", ".tsv", ".parquet")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
BATCH_ROWS = 16  # Arrow holds 2 GiB of text in a batch, and a row may have 64 MiB
BATCH_BYTES = 2**22  # About so much is converted at once, or else one row.


def read_rows(path: Path, growing: bool = False) -> Iterator[DataRow]:
    """Read the file's rows one by one. Its content outranks its suffix.

    A `growing` file is a log that is still being written, so its last line may be unfinished.
    """
    file, suffix = DataFile(path, growing), unpacked_name(path).suffix.lower()
    if file.start.startswith(b"PAR1") or suffix == ".parquet":
        rows = _columnar_rows(file, "Parquet")
    elif file.start.startswith((b"ARROW1", b"\xff\xff\xff\xff")) or suffix in ARROW_SUFFIXES:
        rows = _columnar_rows(file, "Arrow")
    else:
        rows = _text_rows(file, suffix)
    if (first := next(rows, None)) is None:
        raise UserError(f"{path} has no rows. Add some, or name another file.")
    yield first
    try:
        yield from rows
    except LineError as error:
        if not (growing and error.line == sum(p.count("\n") for p in file.pieces()) + 1):
            raise
        log.warning("%s, line %d: this last line is unfinished, and is left out.", path, error.line)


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
        step = _rows_at_once(len(batch), batch.nbytes)
        for start in range(0, len(batch), step):
            for row in batch.slice(start, step).to_pylist(maps_as_pydicts=maps):
                for name in encoded:
                    row[name] = _from_json(row[name], types[name])
                yield row


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, rows * BATCH_BYTES // max(size, 1))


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


def _text_rows(file: DataFile, suffix: str) -> Iterator[DataRow]:
    pieces, start = file.pieces(reach=BATCH_BYTES), ""
    while not re.match(r"\s*\S\s*\S", start) and (piece := next(pieces, "")):
        start += piece
    if re.match(r'\s*[\[{]\s*["{\]]', start) or suffix in JSON_SUFFIXES:
        return json_rows(file.path, chain([start], pieces))
    return table_rows(file, suffix == ".tsv")


def _columnar_rows(file: DataFile, kind: str) -> Iterator[DataRow]:
    import pyarrow

    try:
        with file.seekable() as source:
            if kind == "Parquet":
                yield from batch_rows(_parquet_batches(source))
            elif file.start.startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(source)
                yield from batch_rows(map(reader.get_batch, range(reader.num_record_batches)))
            else:
                yield from batch_rows(pyarrow.ipc.open_stream(source))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(
            f"{file.path} is not a whole {kind} file: {error} Write or download it again."
        ) from None
    pyarrow.default_memory_pool().release_unused()


def _parquet_batches(source: IO[bytes]) -> Iterator[Any]:
    import pyarrow.parquet

    # With these settings, a column is read a page at a time, and not a row group at a time.
    parquet = pyarrow.parquet.ParquetFile(source, buffer_size=2**16, pre_buffer=False)
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        size = min(BATCH_ROWS, _rows_at_once(group.num_rows, group.total_byte_size))
        yield from parquet.iter_batches(size, [number], use_threads=False)
