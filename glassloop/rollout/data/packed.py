"""Keeps rows pickled in a scratch file, from which each is read alone."""

import pickle
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from glassloop.errors import UserError
from glassloop.rollout.data.columns import DataRow, from_cell, is_blank
from glassloop.rollout.data.disk.scratch import Scratch

MAX_ROW = 64 * 2**20
MAX_DEPTH = 100  # a far deeper row could not be pickled
BLOCK = 2**16  # A pass over small rows reads so many bytes at once.
TOO_LARGE = "is over 64 MiB. Keep bulky data in separate files, and put their names in the row."
TOO_DEEP = f"over {MAX_DEPTH} levels deep. Flatten the row."


class Index(NamedTuple):
    offsets: "array[int]"  # Row n lies between offsets n and n + 1 of the scratch file.
    columns: dict[str, set[str]]  # each column's name, with its nested fields' names
    first_filled: dict[str, int]  # for each column, the first row with a value in it


def pack(name: str, rows: Iterable[DataRow], scratch: Scratch) -> Index:
    offsets, columns, first_filled = index = Index(array("q", [scratch.size]), {}, {})
    for number, row in enumerate(rows, 1):
        if len(pickled := pickle.dumps(row)) > MAX_ROW:
            raise UserError(f"{name}, row {number}: the row {TOO_LARGE}")
        offsets.append(scratch.append(pickled))
        for column, value in row.items():
            fields = columns.setdefault(column, set())
            if column not in first_filled and value and not is_blank(value):
                first_filled[column] = number - 1
            if isinstance(value, str) and "{" in value[:8]:
                value = from_cell(value)
            if isinstance(value, dict):
                fields.update(value)
    scratch.flush()
    return index


class PackedRows:
    def __init__(self, scratch: Scratch, index: Index) -> None:
        self._scratch = scratch
        self._offsets, self.columns, self.first_filled = index

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> DataRow:
        return pickle.loads(self._scratch.read(self._offsets[index], self._offsets[index + 1]))

    def __iter__(self) -> Iterator[DataRow]:
        first = 0
        while first < len(self):
            base = self._offsets[first]
            last = max(first + 1, bisect_right(self._offsets, base + BLOCK) - 1)
            block = self._scratch.read(base, self._offsets[last])
            for start, end in pairwise(self._offsets[first : last + 1]):
                yield pickle.loads(block[start - base : end - base])
            first = last

    def size(self, index: int) -> int:
        """The bytes that a row takes, pickled."""
        return self._offsets[index + 1] - self._offsets[index]
