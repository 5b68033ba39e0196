"""Parses CSV and TSV as spreadsheets save them. Cells stay text, so `007` is never a number."""

import csv
import logging
import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import mode

from glassloop.errors import LineError
from glassloop.rollout.data.columns import ANSWER, PROMPT, DataRow
from glassloop.rollout.data.packed import MAX_ROW, TOO_LARGE

log = logging.getLogger(__name__)

HEADER_WITHIN = 50  # lines
FAMILIAR = {*PROMPT, *ANSWER, "response"}


def table_rows(path: Path, text: str, is_tsv: bool) -> Iterator[DataRow]:
    """The rows below the header. Blank rows are skipped."""
    csv.field_size_limit(sys.maxsize)  # the default of 128 KiB is less than a long prompt
    # Files that were joined by `cat` keep their byte-order marks and repeat their header.
    lines = (match[0].removeprefix("\ufeff") for match in re.finditer(r".+\n?|\n", text))
    head = list(islice(lines, HEADER_WITHIN))
    delimiter, above, padded = _layout(head, "\t,;|" if is_tsv else ",\t;|")
    stray = _stray_quote(text, delimiter, above)
    # Many programs write TSV with no quoting at all. A quoted line break is more likely in CSV,
    # and where a line starts with a tab, as indented code does.
    unquoted = bool(stray) and delimiter == "\t" and "\n\t" not in text
    if stray:
        reading = "as text, and each line as a row" if unquoted else "as the start of a quoted cell"
        log.warning(
            f'{path}, line {stray}: a cell starts with a " that does not enclose it on that line. '
            f"It is read {reading}. If that is wrong, save the file as JSON Lines."
        )
    reader = csv.reader(
        chain(head, lines),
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


def _stray_quote(text: str, delimiter: str, above: int) -> int | None:
    """If each line is a whole row when quotes are ignored, the first line with an odd quote."""
    mark = re.escape(delimiter)
    opens_badly = re.compile(rf'(?:^|{mark})"(?!(?:[^"{mark}]|"")*+"(?:{mark}|$))')
    width, stray = None, None
    lines = (match[1] for match in re.finditer(r"(.*)\n?", text))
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
        records = [(cells, head[reader.line_num - 1]) for cells in reader]
        usual_width = mode([len(cells) for cells, _ in records if cells] or [0])
        for index, (cells, line) in enumerate(records):
            if names := [cell.strip().lower() for cell in cells if cell.strip()]:
                familiar = not FAMILIAR.isdisjoint(names)
                rank = (familiar, len(cells) == usual_width, len(names) > 1, -index, len(names))
                candidates.append((rank, (delimiter, index, f"{delimiter} " in line)))
    return max(candidates, key=lambda pair: pair[0])[1] if candidates else (",", -1, False)


def _header(cells: list[str], path: Path, line: int) -> list[str]:
    while not cells[-1].strip():
        cells = cells[:-1]
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    if len(set(names)) < len(names):
        raise LineError(path, line, f"the header has {mode(names)!r} more than once. Rename one.")
    return names
