"""A reducer turns a column into one number for each subset of a scope, or NaN if it has none.

Each docstring is the reducer's entry in docs/metrics.md.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from glassloop.metrics.splits import Scope

Reducer = Callable[[Scope, Any], Any]


def token_mean(scope: Scope, tokens: np.ndarray) -> np.ndarray:
    """The sum over all tokens that have a value, divided by their number."""
    if not (known := ~np.isnan(tokens)).all():
        return scope.total(scope.sums(np.where(known, tokens, 0))) / scope.total(scope.sums(known))
    return scope.total(scope.sums(tokens)) / scope.total(scope.counts)


def sequence_mean(scope: Scope, tokens: np.ndarray) -> np.ndarray:
    """The mean of each response's own mean. Empty responses are skipped."""
    return sample_mean(scope, scope.sums(tokens) / scope.counts)


def sample_mean(scope: Scope, samples: np.ndarray) -> np.ndarray:
    """The mean over the samples, or groups, that have a value."""
    known = ~np.isnan(samples)
    return scope.total(np.where(known, samples, 0)) / scope.total(known)


def loss_mean(scope: Scope, tokens: np.ndarray) -> np.ndarray:
    """The average that `objective.aggregation` uses for the loss."""
    batch, aggregation = scope.batch, scope.batch.objective.aggregation
    if aggregation == "fixed_length":
        return scope.total(scope.sums(tokens)) / (batch.size * batch.step.response_limit)
    return (token_mean if aggregation == "token_mean" else sequence_mean)(scope, tokens)


def sample_share(scope: Scope, _: None) -> np.ndarray:
    """The split's share of all samples. It is logged only for splits that name a category."""
    sizes = scope.members.sum(axis=1)
    has_category = ~np.isin(scope.names, ["", "correct", "incorrect"])
    return np.where(has_category & (sizes > 0), sizes / scope.batch.size, np.nan)


def scalar(_: Scope, number: float) -> list[float]:
    """A single number that the step gives, with no averaging."""
    return [number]


def pearson(_: Scope, pair: tuple[np.ndarray, np.ndarray]) -> list[float]:
    """Pearson's correlation over all tokens. Left out if either side is constant."""
    if any(len(side) == 0 or np.ptp(side) == 0 for side in pair):
        return [np.nan]
    x, y = (side - side.mean() for side in pair)
    return [np.sum(x * y) / np.sqrt(np.sum(x * x) * np.sum(y * y))]


def _unsplit(name: str, function: Callable[..., Any], meaning: str, least: int = 1) -> Reducer:
    """A reducer over all of a step's values that are not NaN, if there are at least `least`."""

    def reduce(_: Scope, values: np.ndarray) -> list[float]:
        known = values[~np.isnan(values)]
        return [function(known) if len(known) >= least else np.nan]

    reduce.__name__, reduce.__doc__ = name, f"The {meaning} over the step's tokens or samples."
    return reduce


mean = _unsplit("mean", np.mean, "mean")
total = _unsplit("total", np.sum, "sum")
population_std = _unsplit("population_std", np.std, "standard deviation, dividing by n,")
std = _unsplit("std", lambda x: np.std(x, ddof=1), "standard deviation, dividing by n - 1,", 2)
# By the ending of a key: the reducer, and its name in a sentence.
STATISTICS = {
    "mean": (mean, "mean"),
    "max": (_unsplit("max", np.max, "maximum"), "maximum"),
    "min": (_unsplit("min", np.min, "minimum"), "minimum"),
    "median": (_unsplit("median", np.median, "median"), "median"),
    "std": (std, "standard deviation"),
}
