"""A reducer turns a column into one number for each subset of a scope, or NaN if it has none.

It summarises each piece of a batch, and then combines the summaries. Each docstring is the
reducer's entry in docs/metrics.md.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from glassloop.metrics.splits import Scope

Fraction = tuple[Any, Any]  # each subset's numerator and denominator
Moments = tuple[int, np.ndarray, np.ndarray]  # a count, the means, and the deviations' products


class Reducer:
    def __init__(
        self, combine: Callable[[list[Any]], Any], summarise: Callable[[Scope, Any], Any]
    ) -> None:
        self.combine, self.summarise = combine, summarise
        self.__name__, self.__doc__ = summarise.__name__, summarise.__doc__


def _divided(fractions: list[Fraction]) -> np.ndarray:
    above, below = zip(*fractions, strict=True)
    return reduce(np.add, above) / reduce(np.add, below)


def _only(summaries: list[Any]) -> Any:
    (result,) = summaries  # Such a metric must read any tokens through `Batch.from_pieces`.
    return result


_fraction, _whole = partial(Reducer, _divided), partial(Reducer, _only)


@_fraction
def token_mean(scope: Scope, tokens: np.ndarray) -> Fraction:
    """The sum over all tokens that have a value, divided by their number."""
    if not (known := ~np.isnan(tokens)).all():
        return scope.total(scope.sums(np.where(known, tokens, 0))), scope.total(scope.sums(known))
    return scope.total(scope.sums(tokens)), scope.total(scope.counts)


@_fraction
def sequence_mean(scope: Scope, tokens: np.ndarray) -> Fraction:
    """The mean of each response's own mean. Empty responses are skipped."""
    return sample_mean.summarise(scope, scope.sums(tokens) / scope.counts)


@_fraction
def sample_mean(scope: Scope, samples: np.ndarray) -> Fraction:
    """The mean over the samples, or groups, that have a value."""
    known = ~np.isnan(samples)
    return scope.total(np.where(known, samples, 0)), scope.total(known)


@_fraction
def loss_mean(scope: Scope, tokens: np.ndarray) -> Fraction:
    """The average that `objective.aggregation` uses for the loss."""
    batch, aggregation = scope.batch, scope.batch.objective.aggregation
    if aggregation == "fixed_length":
        return scope.total(scope.sums(tokens)), batch.size * batch.step.response_limit
    return (token_mean if aggregation == "token_mean" else sequence_mean).summarise(scope, tokens)


@_whole
def sample_share(scope: Scope, _: None) -> np.ndarray:
    """The split's share of all samples. It is logged only for splits that name a category."""
    sizes = scope.members.sum(axis=1)
    has_category = ~np.isin(scope.names, ["", "correct", "incorrect"])
    return np.where(has_category & (sizes > 0), sizes / scope.batch.size, np.nan)


@_whole
def scalar(_: Scope, number: float) -> list[float]:
    """A single number that the step gives, with no averaging."""
    return [number]


def _moments(*sides: np.ndarray) -> Moments:
    means = np.array([side.mean() for side in sides])
    deviations = [side - mean for side, mean in zip(sides, means, strict=True)]
    products = [[(x * y).sum() for y in deviations] for x in deviations]
    return len(sides[0]), means, np.array(products)


def _pooled(one: Moments, other: Moments) -> Moments:
    """The moments of two pieces together, by the update of Chan, Golub and LeVeque."""
    (n, means, products), (m, other_means, other_products) = one, other
    shift = other_means - means
    between = np.outer(shift, shift) * (n * m / (n + m))
    return n + m, means + shift * (m / (n + m)), products + other_products + between


def _correlation(summaries: list[Any]) -> list[float]:
    if not (found := [summary for summary in summaries if summary]):
        return [np.nan]
    moments, ranges = zip(*found, strict=True)
    if not np.ptp(np.hstack(ranges), axis=1).all():
        return [np.nan]
    _, _, ((xx, xy), (_, yy)) = reduce(_pooled, moments)
    return [xy / np.sqrt(xx * yy)]


@partial(Reducer, _correlation)
def pearson(_: Scope, pair: tuple[np.ndarray, np.ndarray]) -> tuple[Moments, Any] | None:
    """Pearson's correlation over all tokens. Left out if either side is constant."""
    return (_moments(*pair), [[side.min(), side.max()] for side in pair]) if len(pair[0]) else None


def _unsplit(
    name: str, of_piece: Callable[..., Any], of_all: Callable[[list[Any]], Any], meaning: str
) -> Reducer:
    """A reducer over all of a step's values that are not NaN, if there are any."""

    def summarise(_: Scope, values: np.ndarray) -> Any:
        known = values[~np.isnan(values)]
        return of_piece(known) if len(known) else None

    def combine(summaries: list[Any]) -> list[float]:
        found = [summary for summary in summaries if summary is not None]
        return [of_all(found) if found else np.nan]

    summarise.__name__ = name
    summarise.__doc__ = f"The {meaning} over the step's tokens or samples."
    return Reducer(combine, summarise)


def _deviation(name: str, ddof: int, divisor: str) -> Reducer:
    def of_all(moments: list[Moments]) -> float:
        n, _, squares = reduce(_pooled, moments)
        return np.sqrt(squares[0, 0] / (n - ddof))

    return _unsplit(name, _moments, of_all, f"standard deviation, dividing by {divisor},")


mean = _unsplit("mean", lambda values: (values.sum(), len(values)), _divided, "mean")
total = _unsplit("total", np.sum, sum, "sum")
population_std, std = _deviation("population_std", 0, "n"), _deviation("std", 1, "n - 1")
# By the ending of a key: the reducer, and its name in a sentence.
STATISTICS = {
    "mean": (mean, "mean"),
    "max": (_unsplit("max", np.max, max, "maximum"), "maximum"),
    "min": (_unsplit("min", np.min, min, "minimum"), "minimum"),
    "median": (_unsplit("median", np.median, _only, "median"), "median"),
    "std": (std, "standard deviation"),
}
