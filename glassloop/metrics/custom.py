"""The user's own metrics: functions of one trajectory, split as the built-in ones are."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glassloop.configs.schema import MetricsConfig
from glassloop.errors import UserError
from glassloop.metrics.metric import Metric
from glassloop.metrics.reducers import sample_mean, token_mean
from glassloop.metrics.splits import Split
from glassloop.trajectory import Trajectory
from glassloop.user_code import load_callable

SECTION = "custom"
Measure = Callable[[Trajectory], Any]


def load_measures(config: MetricsConfig) -> dict[str, Measure]:
    """Load the functions of `metrics.custom`, by key. Each key ends in its function's name."""
    found: dict[str, Measure] = {}
    for name in config.custom:
        function = load_callable(name, "metrics.custom", "trajectory")
        if (key := f"{SECTION}/{name.rpartition(':')[2]}") in found:
            raise UserError(f"Two of metrics.custom would be logged as {key}. Rename one.")
        found[key] = function
    return found


def measured(key: str, measure: Measure, samples: Sequence[Trajectory]) -> Metric:
    """Call `measure` on each sample. It returns a number, an array over the tokens, or None."""
    results: dict[int, np.ndarray] = {}
    for sample in samples:
        results[id(sample)] = np.asarray(measure(sample), np.float64)
        if results[id(sample)].ndim:
            break
    if not any(result.ndim for result in results.values()):
        numbers = np.array([results[id(sample)] for sample in samples])
        return Metric(key, sample_mean, lambda _: numbers, "", (), Split.OUTCOME)

    def tokens_of(sample: Trajectory) -> np.ndarray:
        """The later samples are measured only now, so that their arrays are never all held."""
        try:
            known = id(sample) in results
            result = results[id(sample)] if known else np.asarray(measure(sample), np.float64)
        except ZeroDivisionError as error:  # `evaluate` would pass over it in silence.
            raise ValueError(repr(error)) from error
        if result.shape not in ((), sample.loss_mask.shape):
            raise ValueError(f"it gave {result.size} values for {len(sample.loss_mask)} tokens")
        return np.broadcast_to(result, sample.loss_mask.shape)

    return Metric(key, token_mean, lambda b: b.token.joined(tokens_of), "", (), Split.POSITION)
