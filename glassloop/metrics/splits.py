"""The subsets of a step that a metric is split over, and how each is named in a key."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from glassloop.metrics.batch import Batch

THIRDS = ("early", "middle", "late")
TURNS = (*(f"turn_{number}" for number in range(8)), "turn_later")
TEACHER = "teacher_"  # The prefix of a teacher's split.
RESERVED = {"correct", "incorrect", "other", *THIRDS, *TURNS}


class Split(Enum):
    NONE = ""
    CATEGORY = "category"
    OUTCOME = "correctness, category"
    POSITION = "correctness, category, position"
    TEACHER = "correctness, category, turn; or teacher"


def escape(name: str, reserved: Collection[str]) -> str:
    """Percent-encode a name to be one part of a key, distinct from other and reserved names."""

    def encoded(text: str) -> str:
        return "".join(f"%{byte:02X}" for byte in text.encode(errors="surrogatepass"))

    part = "".join(encoded(c) if c in "%/*" or not c.isprintable() else c for c in name)
    return (encoded(name[0]) + part[1:] if part in reserved else part) or "%"


class Categories:
    """The categories' labels in keys. They come from all the data, so no step changes them."""

    def __init__(self, categories: Iterable[str | None], limit: int) -> None:
        counts = Counter(category for category in categories if category is not None)
        kept = sorted(counts, key=lambda category: (-counts[category], category))[:limit]
        self._labels = {category: escape(category, RESERVED) for category in kept}
        self.warning = ""
        if len(counts) > limit:
            self.warning = (
                f"There are {len(counts)} categories. The {limit} most frequent get splits of "
                "their own and the rest go under `other`; metrics.max_categories sets the number."
            )

    def label(self, category: str | None) -> str | None:
        return None if category is None else self._labels.get(category, "other")

    def teacher_label(self, name: str) -> str:
        """If a category has the same label, the category keeps it and the teacher's is escaped."""
        return escape(TEACHER + name, self._labels.values())


@dataclass(frozen=True)
class Scope:
    """Several subsets of the samples, which a reducer handles at once."""

    batch: Batch
    names: list[str]  # "" is the whole batch
    members: np.ndarray  # [subsets, samples], 1 where the sample belongs
    tokens: np.ndarray | slice  # the tokens that count: all, or those of one third or one turn

    @cached_property
    def _owner(self) -> np.ndarray:
        return self.batch.owner[self.tokens]

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self._owner, minlength=self.batch.size)

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._owner, values[self.tokens], self.batch.size)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each subset's sum of a per-sample column."""
        return np.einsum("sn,n->s", self.members, values)  # `@` would start BLAS's busy threads.


def scopes(batch: Batch, categories: Categories) -> dict[Split, list[Scope]]:
    labels = np.array([categories.label(category) for category in batch.categories], object)
    whole = {"": np.ones(batch.size, bool)}
    by_category = whole | {label: labels == label for label in sorted(set(labels) - {None})}
    correct = batch.sample.get("correct")
    outcomes = {} if correct is None else {"correct": correct == 1, "incorrect": correct == 0}
    by_both = {
        _join(category, outcome): in_category & in_outcome
        for category, in_category in by_category.items()
        for outcome, in_outcome in (whole | outcomes).items()
    }

    def scope(subsets: dict[str, np.ndarray], part: str = "", tokens: Any = slice(None)) -> Scope:
        members = np.array(list(subsets.values()), np.float64)
        return Scope(batch, [_join(name, part) for name in subsets], members, tokens)

    def parts(names: Sequence[str], numbers: np.ndarray) -> list[Scope]:
        found = ((name, np.flatnonzero(numbers == number)) for number, name in enumerate(names))
        return [everything, *(scope(by_both, name, at) for name, at in found if len(at))]

    everything = scope(by_both)
    teachers = np.array(batch.teachers, object)
    names = sorted(filter(None, set(batch.teachers)))
    by_teacher = {categories.teacher_label(name): teachers == name for name in names}
    position = np.arange(len(batch.owner)) - (batch.counts.cumsum() - batch.counts)[batch.owner]
    turns = np.minimum(batch.token.get("turn", []), len(TURNS) - 1)
    return {
        Split.NONE: [scope(whole)],
        Split.CATEGORY: [scope(by_category)],
        Split.OUTCOME: [everything],
        Split.POSITION: parts(THIRDS, 3 * position // batch.counts[batch.owner]),
        Split.TEACHER: parts(TURNS, turns) + ([scope(by_teacher)] if by_teacher else []),
    }


def _join(*parts: str) -> str:
    return "/".join(filter(None, parts))
