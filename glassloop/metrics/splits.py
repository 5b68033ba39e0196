"""The subsets of a step that a metric is split over, and how each is named in a key."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from glassloop.metrics.batch import Batch
from glassloop.text import printable, shortened
from glassloop.trajectory import Group, Problem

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


class ValidationCap:
    """Chooses the `limit` splits of validation that get keys: sources, then their categories.

    It reads only the prompts' sources and categories, so each validation makes the same choice.
    """

    def __init__(self, groups: Sequence[Group], categories: Categories, limit: int) -> None:
        self._categories, self._limit = categories, limit
        sizes = Counter(group.problem.source for group in groups)
        sources = sorted(sizes, key=lambda source: (-sizes[source], source))
        place = {source: number for number, source in enumerate(sources)}
        counts = Counter(pair for pair in map(self._pair, groups) if pair[1])
        pairs = sorted(counts, key=lambda pair: (place[pair[0]], -counts[pair], pair[1]))
        self._pooled = sources[limit - 1 :] if len(sources) > limit else []
        self._unsplit = pairs[max(limit - len(sources), 0) :]
        self._left_out = {*self._pooled, *self._unsplit}
        self.left_out, self._needed = len(self._left_out), len(sources) + len(pairs)
        self._pool = "other"
        while self._pool in sizes:
            self._pool = f"%{self._pool}"

    def relabelled(self, group: Group) -> Group:
        """The group, under the source and the category by which it is logged, and with no row."""
        problem = group.problem
        source = self._pool if problem.source in self._left_out else problem.source
        category = None if self._pair(group) in self._left_out else problem.category
        return replace(group, problem=Problem(problem.instance_id, source, category, "", None, {}))

    @property
    def warning(self) -> str:
        def listed(names: list[str]) -> str:
            shown = [printable(shortened(name, 60)) for name in names[:3]]
            return ", ".join(shown + ["..."] * (len(names) > 3))

        said = [
            f"Validation has {self._needed:,} splits (sources, and categories of a source), and "
            f"only {self._limit:,} get keys."
        ]
        if pooled := self._pooled:
            said += [f"{len(pooled):,} small sources go under `{self._pool}`: {listed(pooled)}"]
        if unsplit := ["/".join(pair) for pair in self._unsplit]:
            said += [f"{len(unsplit):,} categories count only in their source: {listed(unsplit)}"]
        said += [f"To log them all, set metrics.max_validation_splits={self._needed}."]
        return "\n".join(said) if self.left_out else ""

    def _pair(self, group: Group) -> tuple[str, str]:
        return group.problem.source, self._categories.label(group.problem.category) or ""


@dataclass(frozen=True)
class Scope:
    """Several subsets of the samples, which a reducer handles at once."""

    batch: Batch
    names: tuple[str, ...]  # "" is the whole batch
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


Subsets = tuple[tuple[str, ...], np.ndarray]  # a scope's names and members


def subsets_of(batch: Batch, categories: Categories) -> dict[Split, Subsets]:
    """The subsets of the samples that each split has. The teacher's has only the teachers'."""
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
    teachers = np.array(batch.teachers, object)
    names = sorted(filter(None, set(batch.teachers)))
    found = {
        Split.NONE: whole,
        Split.CATEGORY: by_category,
        Split.OUTCOME: by_both,
        Split.TEACHER: {categories.teacher_label(name): teachers == name for name in names},
    }
    return {
        split: (tuple(subsets), np.array(list(subsets.values()), np.float64))
        for split, subsets in found.items()
        if subsets
    }


class Scopes(dict[Split, list[Scope]]):
    """Each split's scopes, made when first needed. `span` places a piece among the samples."""

    def __init__(self, batch: Batch, subsets: dict[Split, Subsets], span: slice) -> None:
        self._batch, self._subsets, self._span = batch, subsets, span

    def __missing__(self, split: Split) -> list[Scope]:
        batch, scopes = self._batch, []
        if split is Split.POSITION:
            starts = batch.counts.cumsum() - batch.counts
            position = np.arange(len(batch.owner)) - starts[batch.owner]
            scopes = self._parts(THIRDS, 3 * position // batch.counts[batch.owner])
        if split is Split.TEACHER:
            scopes = self._parts(TURNS, np.minimum(batch.token.get("turn", []), len(TURNS) - 1))
        if split in self._subsets:
            scopes.append(self._scope(split))
        return self.setdefault(split, scopes)

    def _parts(self, names: Sequence[str], numbers: np.ndarray) -> list[Scope]:
        found = ((name, np.flatnonzero(numbers == number)) for number, name in enumerate(names))
        parts = [self._scope(Split.OUTCOME, name, at) for name, at in found if len(at)]
        return self[Split.OUTCOME] + parts

    def _scope(self, split: Split, part: str = "", tokens: Any = slice(None)) -> Scope:
        names, members = self._subsets[split]
        names = tuple(_join(name, part) for name in names)
        return Scope(self._batch, names, members[:, self._span], tokens)


def _join(*parts: str) -> str:
    return "/".join(filter(None, parts))
