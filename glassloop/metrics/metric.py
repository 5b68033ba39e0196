"""How a metric is declared, and how the declarations are evaluated on a batch."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from glassloop.metrics.batch import Batch, Unmeasured
from glassloop.metrics.reducers import STATISTICS, Reducer, scalar
from glassloop.metrics.splits import Categories, Split, escape, scopes


@dataclass(frozen=True)
class Metric:
    name: str  # If `values` returns a mapping, each of its keys fills a <placeholder> here.
    reducer: Reducer
    values: Callable[[Batch], Any]
    meaning: str
    aliases: tuple[str, ...] = ()
    split: Split = Split.NONE
    healthy: str = ""  # the healthy range, and what to do outside it
    chart: str = ""  # If set, the report starts with this chart open: "whole", or by this split.


def step_stat(name: str, meaning: str, *aliases: str, stat: str = "", **more: Any) -> Metric:
    """A metric that logs one of the step's statistics: by default, the one that ends its name."""
    values = attrgetter(f"step.{stat or name.rpartition('/')[2]}")
    return Metric(name, scalar, values, meaning, aliases, **more)


def statistics(
    name: str, values: Callable[[Batch], Any], what: str, of: str = "mean max min", alias: str = ""
) -> Iterator[Metric]:
    """One metric for each statistic `of` a column. The statistic fills the {} in the name."""
    for statistic in of.split():
        reducer, word = STATISTICS[statistic]
        aliases = (alias.format(statistic),) if alias else ()
        yield Metric(name.format(statistic), reducer, values, f"The {word} of {what}", aliases)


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
            except (Unmeasured, ZeroDivisionError):  # A step with no tokens divides by zero.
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
