"""What a metric's declaration holds, and how declarations are evaluated."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glassloop.metrics.batch import Batch, Unmeasured
from glassloop.metrics.reducers import Reducer, highest, lowest, mean
from glassloop.metrics.splits import Categories, Split, escape, scopes


@dataclass(frozen=True)
class Metric:
    name: str  # with a <placeholder> if `values` returns a mapping
    reducer: Reducer
    values: Callable[[Batch], Any]
    meaning: str
    aliases: tuple[str, ...] = ()
    split: Split = Split.NONE
    healthy: str = ""  # the range, and what to do outside it


def mmm(
    stem: str, values: Callable[[Batch], Any], meaning: str, *aliases: str, joint: str = "/"
) -> list[Metric]:
    """The mean, max and min of one column."""
    return [
        Metric(f"{stem}{end}", reducer, values, meaning, tuple(alias + end for alias in aliases))
        for reducer in (mean, highest, lowest)
        for end in [joint + reducer.__name__]
    ]


def evaluate(
    metrics: Sequence[Metric], batch: Batch, categories: Categories, aliases: bool = True
) -> dict[str, float]:
    """Every metric that the batch can give. A key that has no finite value is left out."""
    by_split = scopes(batch, categories)
    taken = {name for metric in metrics for name in (metric.name, *metric.aliases)}
    row = {}
    with np.errstate(all="ignore"):
        for metric in metrics:
            try:
                for names, values in _instances(metric, batch, taken):
                    section, _, rest = names[0].partition("/")
                    for scope in by_split[metric.split]:
                        results = np.asarray(metric.reducer(scope, values), float).tolist()
                        for subset, result in zip(scope.names, results, strict=True):
                            if not math.isfinite(result):
                                continue
                            if subset:
                                row[f"{section}/{subset}/{rest}"] = result
                            else:
                                row |= dict.fromkeys(names if aliases else names[:1], result)
            except (Unmeasured, ZeroDivisionError):  # the latter in a step with no tokens
                continue
    return row


def _instances(metric: Metric, batch: Batch, taken: set[str]) -> Iterator[tuple[list[str], Any]]:
    """The names and the column of each metric that the declaration stands for."""
    names, values = [metric.name, *metric.aliases], metric.values(batch)
    if not (placeholder := re.search(r"<\w+>$", metric.name)):
        yield names, values
        return
    stem = metric.name[: placeholder.start()]
    reserved = {name.removeprefix(stem) for name in taken if name.startswith(stem)}
    for key, column in values.items():
        yield [name.replace(placeholder[0], escape(str(key), reserved)) for name in names], column
