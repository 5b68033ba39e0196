"""A list of problems, with the statistics that start-up needs, gathered in a single pass."""

import json
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from glassloop.trajectory import Problem


class Frame(NamedTuple):
    """All that decides how many tokens a chat template adds to a problem's texts."""

    roles: tuple[str, ...] | None  # None if a message has fields besides its role and content
    is_text: bool
    has_prefill: bool
    arguments: str  # the row's tools and template arguments as JSON, or "" if it has neither


class Kind(NamedTuple):
    source: str
    category: str | None
    frame: Frame


class Problems:
    def __init__(self, *parts: Sequence[Problem], bare: Sequence[Sequence[Problem]] = ()) -> None:
        """Each part is a file. `bare` holds the same parts, with nothing added to their prompts."""
        self.parts, self._bare = parts, bare
        numbers: dict[tuple[Any, ...], int] = {}
        kinds, sizes, hashes = array("q"), array("q"), bytearray()
        for problem in self:
            messages = problem.messages
            simple = max(map(len, messages)) == 2
            roles = tuple([message["role"] for message in messages]) if simple else None
            given = [problem.tools, problem.template_args]
            arguments = json.dumps(given, default=str) if any(given) else ""
            frame = roles, isinstance(problem.prompt, str), bool(problem.prefill), arguments
            kind = problem.source, problem.category, frame
            kinds.append(numbers.setdefault(kind, len(numbers)))
            text = "\0".join([message["content"] for message in messages])
            text += f"\1{problem.prefill}" if problem.prefill else ""
            data = text.encode()
            hashes += blake2b(data + arguments.encode(), digest_size=8).digest()
            if not text.isascii():  # a tokenizer may normalise the text, and NFKD is longest
                data = unicodedata.normalize("NFKD", text).encode()
            sizes.append(len(data))
        self.kinds = [Kind(source, category, Frame(*frame)) for source, category, frame in numbers]
        self.kind = np.array(kinds, np.int64)  # each problem's index into `kinds`
        self.sizes = np.array(sizes, np.int64)  # the size of each prompt's text, in bytes
        self.hashes = np.frombuffer(hashes, "<u8")  # the hash of each prompt

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, index: int) -> Problem:
        index = range(len(self))[index]
        for part in self.parts:
            if index < len(part):
                break
            index -= len(part)
        return part[index]

    def __iter__(self) -> Iterator[Problem]:
        return chain.from_iterable(self.parts)

    def bare(self) -> "Problems":
        """These problems without the options, passages, tools and so on that other columns add."""
        same = all(bare is part for bare, part in zip(self._bare, self.parts, strict=False))
        return self if same else Problems(*self._bare)

    def examples(self, most: int) -> Iterator[Problem]:
        """At most about `most` problems, evenly spread, including the first of each source."""
        if len(self) <= most:
            return iter(self)
        spread = range(0, len(self), -(-len(self) // most))
        return map(self.__getitem__, sorted({*self.firsts(np.arange(len(self))), *spread}))

    def firsts(self, rows: np.ndarray) -> list[int]:
        """Among these row numbers, the first that belongs to each source."""
        found: dict[str, int] = {}
        for row in np.sort(rows[np.unique(self.kind[rows], return_index=True)[1]]).tolist():
            found.setdefault(self.kinds[self.kind[row]].source, row)
        return list(found.values())
