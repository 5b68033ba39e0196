"""A run's validations so far: the first, the best and the last, and the best step by a metric."""

import re
from collections import defaultdict
from collections.abc import Container
from fnmatch import fnmatchcase
from statistics import fmean
from typing import NamedTuple

from glassloop.errors import UserError, did_you_mean
from glassloop.metrics.families.distillation import DIVERGENCE
from glassloop.metrics.logbook import MetricsRow
from glassloop.metrics.splits import escape
from glassloop.text import shortened

MOST_SOURCES = 10  # A summary of more sources gives their mean.
LEFT_OUT = "val-cap/left_out_splits"  # Only a validation above the cap has this key.
_ALL = "all sources: "
_MAIN = re.compile(r"val-core/(.*)/(acc/\w+@\d+(?:/mean)?|gkd/loss)", re.DOTALL)


class Point(NamedTuple):
    step: int
    value: float

    def __str__(self) -> str:
        return f"{self.value:.4g} at step {self.step}"


class Result(NamedTuple):
    key: str
    first: Point
    best: Point
    last: Point

    def __str__(self) -> str:
        return f"{self.key}: first {self.first}, best {self.best}, last {self.last}"


class Validations:
    """`keep_best` is a key or a pattern of keys. A leading minus means that lower is better."""

    def __init__(self, keep_best: str | None = None) -> None:
        self._wanted = keep_best
        self._results: dict[str, Result] = {}
        self._scores: dict[int, float] = {}
        self._lacking: MetricsRow | None = None  # the last row that surely has no such key

    def add(self, row: MetricsRow, replayed: bool = False) -> None:
        for key, value in headlines(row).items():
            point = Point(int(row["step"]), value)
            _, first, best, _ = self._results.get(key, (key, point, point, point))
            best = max(best, point, key=lambda point: _sign(key) * point.value)
            self._results[key] = Result(key, first, best, point)
        if not (wanted := self._wanted):
            return
        whole = LEFT_OUT not in row or wanted.removeprefix("-") in row
        if (score := score_of(wanted, row) if whole else row.get(best_key(wanted))) is not None:
            self._scores[int(row["step"])] = score
        elif whole or not replayed:  # An earlier capped row may have been scored by another key.
            self._lacking = row

    def results(self) -> list[Result]:
        """One for each of the `headlines`."""
        return list(self._results.values())

    def best_step(self, among: Container[int]) -> int | None:
        """The earliest of these trained steps with the best score by `keep_best`."""
        if self._wanted and self._lacking and not self._scores:
            pattern, main = self._wanted.removeprefix("-"), filter(_MAIN.fullmatch, self._lacking)
            logged = f" It logs {shortened(', '.join(main), 1000)}."
            raise UserError(
                f"train.keep_best names {pattern}, which validation does not log."
                + (did_you_mean(pattern, self._lacking) or logged)
            )
        steps = (step for step in self._scores if step and step in among)
        return max(steps, key=self._scores.__getitem__, default=None)


def headlines(row: MetricsRow) -> dict[str, float]:
    """Each source's main accuracies and divergence, or their means if there are many sources."""
    main = [match for key in row if (match := _MAIN.fullmatch(key))]
    if len({match[1] for match in main}) <= MOST_SOURCES:
        return {match[0]: row[match[0]] for match in main}
    by_name = defaultdict(list)
    for key, source, name in ((match[0], *match.groups()) for match in main):
        by_name[name].append((row[key], row.get(f"val-aux/{source}/prompts", 1)))
    return {_ALL + name: fmean(*zip(*found, strict=True)) for name, found in by_name.items()}


def matching(wanted: str, row: MetricsRow) -> dict[str, float]:
    pattern = wanted.removeprefix("-")
    return {key: n for key, n in row.items() if key == pattern or fnmatchcase(key, pattern)}


def score_of(wanted: str, row: MetricsRow) -> float | None:
    """The mean of the keys that `wanted` names, with the sign that makes higher better."""
    pattern = wanted.removeprefix("-")
    found = {pattern: row[pattern]} if pattern in row else matching(wanted, row)
    values = [value * (_sign(key) if pattern == wanted else -1) for key, value in found.items()]
    return fmean(values) if values else None


def best_key(wanted: str) -> str:
    """The key under which a capped validation logs its `score_of`, for a resumed run to read."""
    return f"val-cap/keep_best/{escape(wanted, ())}"


def _sign(key: str) -> int:
    return -1 if key.endswith((f"/{DIVERGENCE.name}", f"{_ALL}{DIVERGENCE.name}")) else 1
