"""How a column becomes a number: one for each subset of a scope, and NaN where there is none.

Each docstring is the reducer's entry in docs/metrics.md.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from glassloop.metrics.splits import Scope

Reducer = Callable[[Scope, Any], Any]


def tok(scope: Scope, tokens: np.ndarray) -> np.ndarray:
    """The sum over all tokens that have a value, divided by their number."""
    if not (known := ~np.isnan(tokens)).all():
        return scope.total(scope.sums(np.where(known, tokens, 0))) / scope.total(scope.sums(known))
    return scope.total(scope.sums(tokens)) / scope.total(scope.counts)


def seq(scope: Scope, tokens: np.ndarray) -> np.ndarray:
    """The mean of each response's own mean. Empty responses are skipped."""
    return smp(scope, scope.sums(tokens) / scope.counts)


def smp(scope: Scope, samples: np.ndarray) -> np.ndarray:
    """The mean over the samples, or groups, that have a value."""
    known = ~np.isnan(samples)
    return scope.total(np.where(known, samples, 0)) / scope.total(known)


def like_loss(scope: Scope, tokens: np.ndarray) -> np.ndarray:
    """As `objective.aggregation` averages the loss."""
    batch = scope.batch
    if batch.objective.aggregation == "fixed_length":
        return scope.total(scope.sums(tokens)) / (batch.size * batch.step.response_limit)
    return (tok if batch.objective.aggregation == "token_mean" else seq)(scope, tokens)


def share(scope: Scope, _: None) -> np.ndarray:
    """The split's samples over all samples. Only for splits with a category."""
    sizes = scope.members.sum(axis=1)
    has_category = ~np.isin(scope.names, ["", "correct", "incorrect"])
    return np.where(has_category & (sizes > 0), sizes / scope.batch.size, np.nan)


def value(_: Scope, number: float) -> list[float]:
    """One number for the step."""
    return [number]


def pearson(_: Scope, pair: tuple[np.ndarray, np.ndarray]) -> list[float]:
    """Pearson's correlation over all tokens. Left out if either side is constant."""
    if any(len(side) == 0 or np.ptp(side) == 0 for side in pair):
        return [np.nan]
    x, y = (side - side.mean() for side in pair)
    return [np.sum(x * y) / np.sqrt(np.sum(x * x) * np.sum(y * y))]


def _over_known(name: str, function: Callable[..., Any], least: int, meaning: str) -> Reducer:
    def reduce(_: Scope, values: np.ndarray) -> list[float]:
        known = values[~np.isnan(values)]
        return [function(known) if len(known) >= least else np.nan]

    reduce.__name__, reduce.__doc__ = name, meaning
    return reduce


mean = _over_known("mean", np.mean, 1, "The mean over the whole step's tokens or samples.")
highest = _over_known("max", np.max, 1, "The greatest in the whole step.")
lowest = _over_known("min", np.min, 1, "The least in the whole step.")
median = _over_known("median", np.median, 1, "The median over the whole step.")
total = _over_known("sum", np.sum, 1, "The sum over the whole step.")
sd0 = _over_known("sd0", np.std, 1, "The standard deviation, dividing by n.")
sd1 = _over_known("sd1", lambda x: np.std(x, ddof=1), 2, "The same, dividing by n - 1.")
