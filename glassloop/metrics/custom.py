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
    results = [np.asarray(measure(sample), np.float64) for sample in samples]
    if not any(result.ndim for result in results):
        return Metric(key, sample_mean, lambda _: np.array(results), "", (), Split.OUTCOME)
    tokens = []
    for result, sample in zip(results, samples, strict=True):
        if result.shape not in ((), sample.loss_mask.shape):
            raise ValueError(f"it gave {result.size} values for {len(sample.loss_mask)} tokens")
        tokens.append(np.broadcast_to(result, sample.loss_mask.shape)[sample.loss_mask])
    return Metric(key, token_mean, lambda _: np.concatenate(tokens), "", (), Split.POSITION)
