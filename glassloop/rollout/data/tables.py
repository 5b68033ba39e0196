"""Parses CSV and TSV as spreadsheets save them. Cells stay text, so `007` is never a number."""

import csv
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import mode

from glassloop.errors import LineError
from glassloop.rollout.data.columns import ANSWER, PROMPT, DataRow
from glassloop.rollout.data.disk.data_file import DataFile
from glassloop.rollout.data.packed import MAX_ROW, TOO_LARGE

log = logging.getLogger(__name__)

HEADER_WITHIN = 50  # lines
FAMILIAR = {*PROMPT, *ANSWER, "response"}


def table_rows(file: DataFile, is_tsv: bool) -> Iterator[DataRow]:
    """The rows below the header. Blank rows are skipped."""
    csv.field_size_limit(sys.maxsize)  # the default of 128 KiB is less than a long prompt
    path, delimiters = file.path, "\t,;|" if is_tsv else ",\t;|"
    delimiter, above, padded = _layout(list(islice(_lines(file), HEADER_WITHIN)), delimiters)
    stray = _stray_quote(file.lines(), delimiter, above)
    # Many programs write TSV with no quoting at all. A quoted line break is more likely in CSV,
    # and where a line starts with a tab, as indented code does.
    indented = (line.startswith("\t") for line in islice(file.lines(), 1, None))
    unquoted = bool(stray) and delimiter == "\t" and not any(indented)
    if stray:
        reading = "as text, and each line as a row" if unquoted else "as the start of a quoted cell"
        log.warning(
            f'{path}, line {stray}: a cell starts with a " that does not enclose it on that line. '
            f"It is read {reading}. If that is wrong, save the file as JSON Lines."
        )
    reader = csv.reader(
        _lines(file),
        delimiter=delimiter,
        skipinitialspace=padded,
        strict=True,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
    )
    header, header_cells, line = None, None, 1
    try:
        for index, cells in enumerate(reader):
            if len(content := "".join(cells)) > MAX_ROW:
                raise LineError(path, line, f"the row {TOO_LARGE}")
            if index == above:
                header, header_cells = _header(cells, path, line), cells
            elif header and cells != header_cells and content.strip():
                if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                    cause = (
                        f"the row has {len(cells)} cell(s) and the header {len(header)}. Give "
                        "every column a cell, and put double quotes around a cell that holds "
                        f"{delimiter!r} or a line break."
                    )
                    raise LineError(path, line, cause)
                yield dict(zip(header, cells, strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        fix = 'Put double quotes around the whole cell, and write each " inside it as "".'
        cause = f"a quoted cell is not closed properly ({error}). {fix}"
        raise LineError(path, line, cause) from None


def _lines(file: DataFile) -> Iterator[str]:
    """Files that were joined by `cat` keep their byte-order marks and repeat their header."""
    return (line.removeprefix("\ufeff") for line in file.lines())


def _stray_quote(lines: Iterable[str], delimiter: str, above: int) -> int | None:
    """If each line is a whole row when quotes are ignored, the first line with an odd quote."""
    mark = re.escape(delimiter)
    opens_badly = re.compile(rf'(?:^|{mark})"(?!(?:[^"{mark}]|"")*+"(?:{mark}|$))')
    width, stray = None, None
    for number, line in islice(enumerate(lines, 1), max(above, 0), None):
        if line.strip():
            width = width or line.count(delimiter)
            if not width or line.count(delimiter) != width:
                return None
            if not stray and opens_badly.search(line):
                stray = number
    return stray


def _layout(head: list[str], delimiters: str) -> tuple[str, int, bool]:
    """The delimiter, the number of records above the header, and whether spaces pad the cells.

    csv.Sniffer counts characters line by line, so prose and titles mislead it. This looks for the
    header instead: the record with a familiar name, the table's usual width and several cells.
    """
    candidates = []
    for delimiter in delimiters:
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        widths, records = [], []  # The cells are not kept, since each may hold megabytes.
        for index, cells in enumerate(reader):
            widths += [len(cells)] if cells else []
            if names := [cell.strip().lower() for cell in cells if cell.strip()]:
                padded = f"{delimiter} " in head[reader.line_num - 1]
                familiar = not FAMILIAR.isdisjoint(names)
                records.append((index, familiar, len(cells), len(names), padded))
        for index, familiar, width, named, padded in records:
            rank = (familiar, width == mode(widths), named > 1, -index, named)
            candidates.append((rank, (delimiter, index, padded)))
    return max(candidates, key=lambda pair: pair[0])[1] if candidates else (",", -1, False)


def _header(cells: list[str], path: Path, line: int) -> list[str]:
    while not cells[-1].strip():
        cells = cells[:-1]
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    if len(set(names)) < len(names):
        raise LineError(path, line, f"the header has {mode(names)!r} more than once. Rename one.")
    return names
