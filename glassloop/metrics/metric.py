"""How a metric is declared, and how the declarations are evaluated on a batch."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from glassloop.metrics.batch import Batch, TooLong, Unmeasured
from glassloop.metrics.reducers import STATISTICS, Reducer, scalar
from glassloop.metrics.splits import Categories, Scopes, Split, escape, subsets_of

Names = tuple[str, ...]
Summaries = dict[tuple[Names, Names], list[Any]]  # each piece's, by a metric's and a scope's names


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
    taken = {name for metric in metrics for name in (metric.name, *metric.aliases)}
    row = {}
    with np.errstate(all="ignore"):
        for metric, found in _summaries(metrics, batch, categories, taken):
            for (names, subsets), summaries in found.items():
                section, _, rest = names[0].partition("/")
                results = np.asarray(metric.reducer.combine(summaries), float).tolist()
                for subset, result in zip(subsets, results, strict=True):
                    if not math.isfinite(result):
                        continue
                    if subset:
                        row[f"{section}/{subset}/{rest}"] = result
                    else:
                        row |= dict.fromkeys(names if aliases else names[:1], result)
    return row


def _summaries(
    metrics: Sequence[Metric], batch: Batch, categories: Categories, taken: set[str]
) -> list[tuple[Metric, Summaries]]:
    """Summarise each metric on the whole batch, or else on each of its pieces."""

    def add(metric: Metric, found: Summaries, part: Batch, scopes: Scopes) -> None:
        with suppress(Unmeasured, ZeroDivisionError):  # A step with no tokens divides by zero.
            for names, values in _instances(metric, part, taken):
                for scope in scopes[metric.split]:
                    summary = metric.reducer.summarise(scope, values)
                    found[names, scope.names].append(summary)

    everything: list[tuple[Metric, Summaries]] = [(m, defaultdict(list)) for m in metrics]
    subsets, by_piece = subsets_of(batch, categories), []
    whole = Scopes(batch, subsets, slice(None))
    for metric, found in everything:
        try:
            add(metric, found, batch, whole)
        except TooLong:
            by_piece.append((metric, found))
    for span, piece in batch.pieces() if by_piece else ():
        scopes = Scopes(piece, subsets, span)
        for metric, found in by_piece:
            add(metric, found, piece, scopes)
    return everything


def _instances(metric: Metric, batch: Batch, taken: set[str]) -> Iterator[tuple[Names, Any]]:
    """The names and the column of each metric that the declaration stands for."""
    names, values = (metric.name, *metric.aliases), metric.values(batch)
    if not (placeholder := re.search(r"<\w+>$", metric.name)):
        yield names, values
        return
    stem = metric.name[: placeholder.start()]
    reserved = {name.removeprefix(stem) for name in taken if name.startswith(stem)}
    for key, column in values.items():
        label = escape(str(key), reserved)
        yield tuple(name.replace(placeholder[0], label) for name in names), column
