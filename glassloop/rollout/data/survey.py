"""Problems, with all that start-up needs to know of them from a single pass."""

import unicodedata
from array import array
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from glassloop.trajectory import Problem


class Part(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Problem: ...

    def __iter__(self) -> Iterator[Problem]: ...


class Kind(NamedTuple):
    source: str
    category: str | None
    # What a chat template adds depends on these. None if a message has more than its text.
    roles: tuple[str, ...] | None
    is_text: bool


class Problems:
    def __init__(self, *parts: Part) -> None:
        self._parts = parts
        numbers: dict[tuple[object, ...], int] = {}
        kinds, sizes, hashes = array("q"), array("q"), bytearray()
        for problem in self:
            messages = problem.messages
            simple = max(map(len, messages)) == 2
            roles = tuple([message["role"] for message in messages]) if simple else None
            kind = problem.source, problem.category, roles, isinstance(problem.prompt, str)
            kinds.append(numbers.setdefault(kind, len(numbers)))
            text = "\0".join([message["content"] for message in messages])
            data = text.encode()
            hashes += blake2b(data, digest_size=8).digest()
            if not text.isascii():  # a tokenizer may normalise it, and this is the longest form
                data = unicodedata.normalize("NFKD", text).encode()
            sizes.append(len(data))
        self.kinds = [Kind._make(kind) for kind in numbers]
        self.kind = np.array(kinds, np.int64)  # each problem's, as an index of `kinds`
        self.sizes = np.array(sizes, np.int64)  # the bytes of its messages' texts
        self.hashes = np.frombuffer(hashes, "<u8")  # of those texts

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, index: int) -> Problem:
        index = range(len(self))[index]
        for part in self._parts:
            if index < len(part):
                break
            index -= len(part)
        return part[index]

    def __iter__(self) -> Iterator[Problem]:
        return chain.from_iterable(self._parts)

    def examples(self, most: int) -> Iterator[Problem]:
        """All of them; or about so many evenly spread, and the first of each source."""
        if len(self) <= most:
            return iter(self)
        spread = range(0, len(self), -(-len(self) // most))
        return map(self.__getitem__, sorted({*self.firsts(np.arange(len(self))), *spread}))

    def firsts(self, rows: np.ndarray) -> list[int]:
        """Of these rows, each source's first."""
        found: dict[str, int] = {}
        for row in np.sort(rows[np.unique(self.kind[rows], return_index=True)[1]]).tolist():
            found.setdefault(self.kinds[self.kind[row]].source, row)
        return list(found.values())
