"""Writes and reads metrics.jsonl. It can be read during a run, or after the run was killed."""

import errno
import json
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from glassloop.errors import UserError, refuse_newer

log = logging.getLogger(__name__)

NAME = "metrics.jsonl"
FORMAT_VERSION = 1
MetricsRow = Mapping[str, float]  # one line of a log: numbers by key


def append_row(path: Path, row: MetricsRow) -> None:
    line = f"{json.dumps(row, allow_nan=False)}\n".encode()
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            if file.write(line) != len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)  # Half a line would spoil the next line too.
            raise


def find_log(folder: Path) -> Path:
    if not (folder / NAME).is_file():
        raise UserError(
            f"There is no {NAME} in {folder}. Name a run's folder, after its first step."
        )
    return folder / NAME


def is_ours(path: Path) -> bool:
    """Whether glassloop wrote this log. Other trainers give theirs the same name."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(200)
        return path.name == NAME and (not start or b'"format_version"' in start)
    return False


def is_validation(row: MetricsRow) -> bool:
    """The format has no field for a line's kind, but only validation's lines have this key."""
    return "timing_s/testing" in row


def read_lines(path: Path) -> Iterator[tuple[str, dict[str, float] | None]]:
    """Each line's text and its numbers. The numbers are None if the line is damaged."""
    try:
        file = path.open(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        for line in file:
            try:
                row = json.loads(line, parse_int=float)
                row["step"] = float(int(row["step"]))
                refuse_newer(path, row.get("format_version", 1), FORMAT_VERSION)
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
                yield line, None
            else:
                yield line, {key: value for key, value in row.items() if type(value) is float}


def read_rows(path: Path) -> Iterator[dict[str, float]]:
    """Each line's numbers, in the order of the steps. A damaged line is left out with a warning."""
    newest = -math.inf
    for number, (line, row) in enumerate(read_lines(path), 1):
        if row is None:
            if line.strip() and line.endswith("\n"):  # The last line may still be being written.
                log.warning(f"{path}, line {number} is damaged, and left out.")
        elif row["step"] < newest:
            raise UserError(f"{path}, line {number}: the steps go back. Keep one run to a file.")
        else:
            newest = row["step"]
            yield row
