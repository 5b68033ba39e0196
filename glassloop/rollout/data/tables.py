"""CSV and TSV as spreadsheets save them. Cells stay text, so `007` is never a number."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from statistics import mode

from glassloop.errors import UserError
from glassloop.rollout.data.columns import ANSWER, PROMPT
from glassloop.rollout.data.packed import MAX_ROW, TOO_LARGE

HEADER_WITHIN = 50  # lines
FAMILIAR = {*PROMPT, *ANSWER, "response"}


def table_rows(path: Path, file: Iterable[str]) -> Iterator[dict[str, str]]:
    """The records below the header, without the blank ones."""
    csv.field_size_limit(MAX_ROW)  # the default, 128 KiB, is less than a long prompt
    lines = (line.removeprefix("\ufeff") for line in file)
    head = list(islice(lines, HEADER_WITHIN))
    if (size := max(map(len, head), default=0)) > MAX_ROW:
        raise UserError(f"{path}, line {[*map(len, head)].index(size) + 1}: the row {TOO_LARGE}")
    delimiter, above, padded = _layout(head, ",\t;|" if path.suffix != ".tsv" else "\t,;|")
    reader = csv.reader(
        chain(head, lines), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    header: list[str] = []
    header_cells: list[str] = []  # as written: files joined by `cat` repeat them
    line = 1
    try:
        for index, cells in enumerate(reader):
            if index == above:
                header, header_cells = _header(cells, f"{path}, line {line}"), cells
            elif header and cells != header_cells and "".join(cells).strip():
                if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                    raise UserError(
                        f"{path}, line {line}: the row has {len(cells)} cell(s) and the header "
                        f"{len(header)}. Give every column a cell, and put double quotes around "
                        f"a cell that holds {delimiter!r} or a line break."
                    )
                yield dict(zip(header, cells, strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise UserError(
                f"{path}, line {line}: a quote is not closed, or the row {TOO_LARGE}"
            ) from None
        raise UserError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). "
            'Put double quotes around the whole cell, and write each " inside it as "".'
        ) from None


def _layout(head: list[str], delimiters: str) -> tuple[str, int, bool]:
    """The delimiter, the number of records above the header, and whether spaces pad the cells.

    csv.Sniffer counts characters line by line, which prose and titles mislead. So the header is
    sought directly: it has a familiar name, the table's usual width and several cells.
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


def _header(cells: list[str], place: str) -> list[str]:
    while not cells[-1].strip():
        cells = cells[:-1]
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    if len(set(names)) < len(names):
        repeated = mode(names)
        raise UserError(f"{place}: the header has {repeated!r} more than once. Rename one.")
    return names
