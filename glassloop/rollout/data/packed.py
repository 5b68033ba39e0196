"""Keeps rows pickled, at about their file's size. As dicts they would take up to four times it."""

import pickle
from collections.abc import Iterable, Iterator

from glassloop.errors import UserError
from glassloop.rollout.data.columns import DataRow, from_cell, is_blank

MAX_ROW = 64 * 2**20
MAX_DEPTH = 100  # a far deeper row could not be pickled
TOO_LARGE = "is over 64 MiB. Keep bulky data in separate files, and put their names in the row."
TOO_DEEP = f"over {MAX_DEPTH} levels deep. Flatten the row."


class PackedRows:
    def __init__(self, name: str, rows: Iterable[DataRow]) -> None:
        self._pickles: list[bytes] = []
        self.columns: dict[str, set[str]] = {}  # each column's name, with its nested fields' names
        self.first_filled: dict[str, int] = {}  # for each column, the first row with a value in it
        for number, row in enumerate(rows, 1):
            self._pickles.append(pickle.dumps(row))
            if len(self._pickles[-1]) > MAX_ROW:
                raise UserError(f"{name}, row {number}: the row {TOO_LARGE}")
            for column, value in row.items():
                fields = self.columns.setdefault(column, set())
                if column not in self.first_filled and value and not is_blank(value):
                    self.first_filled[column] = number - 1
                if isinstance(value, str) and "{" in value[:8]:
                    value = from_cell(value)
                if isinstance(value, dict):
                    fields.update(value)

    def __len__(self) -> int:
        return len(self._pickles)

    def __getitem__(self, index: int) -> DataRow:
        return pickle.loads(self._pickles[index])

    def __iter__(self) -> Iterator[DataRow]:
        return map(pickle.loads, self._pickles)
