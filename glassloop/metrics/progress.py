"""A run's validations so far: the first, the best and the last, and the best step by a metric."""

import re
from collections.abc import Container
from fnmatch import fnmatchcase
from statistics import fmean
from typing import NamedTuple

from glassloop.errors import UserError, did_you_mean
from glassloop.metrics.families.distillation import DIVERGENCE
from glassloop.metrics.logbook import MetricsRow

_MAIN = re.compile(r"val-core/.*(?<!/std)")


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
    def __init__(self) -> None:
        self._rows: list[MetricsRow] = []
        self._main: dict[str, None] = {}

    def add(self, row: MetricsRow) -> None:
        self._rows.append(row)
        self._main |= dict.fromkeys(key for key in row if _MAIN.fullmatch(key))

    def results(self) -> list[Result]:
        """One for each source's main accuracies and its divergence from the teacher."""
        results = []
        for key in self._main:
            points = [Point(int(row["step"]), row[key]) for row in self._rows if key in row]
            best = max(points, key=lambda point: _sign(key) * point.value)
            results.append(Result(key, points[0], best, points[-1]))
        return results

    def best_step(self, wanted: str, among: Container[int]) -> int | None:
        """The earliest of these trained steps with the best mean of the keys that match `wanted`.

        A leading minus means that lower is better, as it always is for a divergence.
        """
        pattern, scores = wanted.removeprefix("-"), {}
        for row in self._rows:
            keys = [pattern] if pattern in row else [k for k in row if fnmatchcase(k, pattern)]
            if keys:
                values = (row[key] * (_sign(key) if pattern == wanted else -1) for key in keys)
                scores[int(row["step"])] = fmean(values)
        if self._rows and not scores:
            raise UserError(
                f"train.keep_best names {pattern}, which validation does not log."
                + (did_you_mean(pattern, self._rows[-1]) or f" It logs {', '.join(self._main)}.")
            )
        steps = (step for step in scores if step and step in among)
        return max(steps, key=scores.__getitem__, default=None)


def _sign(key: str) -> int:
    return -1 if key.endswith(f"/{DIVERGENCE.name}") else 1
