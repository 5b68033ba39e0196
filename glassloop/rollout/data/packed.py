"""Rows in memory, at about the size of their file. As dicts they would take up to four times it."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from glassloop.errors import UserError
from glassloop.rollout.data.columns import from_cell

Row = dict[str, Any]

BLOCK = 64  # rows
MAX_ROW = 64 * 2**20
MAX_DEPTH = 100  # a far deeper row could not be pickled
TOO_LARGE = "is over 64 MiB. Keep bulky data in files of its own, and their names in the row."
TOO_DEEP = f"over {MAX_DEPTH} levels deep. Flatten the row."


class PackedRows:
    def __init__(self, name: str, rows: Iterable[Row]) -> None:
        self._blocks: list[bytes] = []
        self._open: tuple[int, list[Row]] = -1, []
        self._count = 0
        self.columns: dict[str, set[str]] = {}  # each with the fields of the objects in it
        stream = iter(rows)
        while block := list(islice(stream, BLOCK)):
            self._blocks.append(pickle.dumps(block))
            for number, row in enumerate(block, self._count + 1):
                if len(self._blocks[-1]) > MAX_ROW and len(pickle.dumps(row)) > MAX_ROW:
                    raise UserError(f"{name}, row {number}: the row {TOO_LARGE}")
                self._note_columns(row)
            self._count += len(block)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        number, offset = divmod(index, BLOCK)
        if self._open[0] != number:
            self._open = number, pickle.loads(self._blocks[number])
        return self._open[1][offset]

    def __iter__(self) -> Iterator[Row]:
        for block in self._blocks:
            yield from pickle.loads(block)

    def _note_columns(self, row: Row) -> None:
        for name, value in row.items():
            if name not in self.columns:
                self.columns[name] = set()
            if isinstance(value, str) and "{" in value[:8]:
                value = from_cell(value)
            if isinstance(value, dict):
                self.columns[name].update(value)
