"""A run's metrics.jsonl, which may be read while it is written, or after a kill."""

import errno
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from glassloop.errors import UserError, refuse_newer

log = logging.getLogger(__name__)

NAME = "metrics.jsonl"
FORMAT_VERSION = 1


def append_row(path: Path, row: Mapping[str, float]) -> None:
    line = f"{json.dumps(row, allow_nan=False)}\n".encode()
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            if file.write(line) != len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)  # half a line would spoil the next one too
            raise


def find_log(folder: Path) -> Path:
    if not (folder / NAME).is_file():
        raise UserError(
            f"There is no {NAME} in {folder}. Name a run's folder, after its first step."
        )
    return folder / NAME


def read_rows(path: Path) -> Iterator[dict[str, float]]:
    """Each whole line's numbers, in order of their steps. A damaged line is left out."""
    newest = -math.inf
    try:
        file = path.open(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line, parse_int=float)
                step, version = int(row["step"]), row.get("format_version", 1) + 0
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
                if line.strip() and line.endswith("\n"):  # the last may still be on its way
                    log.warning(f"{path}, line {number} is damaged, and left out.")
                continue
            refuse_newer(path, version, FORMAT_VERSION)
            if step < newest:
                raise UserError(
                    f"{path}, line {number}: the steps go back. Keep one run to a file."
                )
            newest = step
            yield {key: value for key, value in row.items() if type(value) is float}
