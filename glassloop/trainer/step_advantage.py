"""Calls `objective.step_advantage`, and checks what it returns before the loss sees it."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from glassloop.configs.schema import Config
from glassloop.errors import UserError
from glassloop.trajectory import Group, Trajectory
from glassloop.user_code import load_callable

if TYPE_CHECKING:
    from glassloop.distributed import Cluster

KEY = "objective.step_advantage"


def step_estimator(config: Config) -> Callable[..., Any] | None:
    name = config.objective.step_advantage
    return load_callable(name, KEY, "groups") if name else None


def assign_step_advantages(
    estimator: Callable[..., Any], groups: Sequence[Group], cluster: "Cluster"
) -> None:
    """Only the first rank calls the estimator, so that it may be random or keep a state."""
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    names = {"old_logprobs", "entropy", *(name for t in trajectories for name in t.tokens)}
    for trajectory in trajectories:
        if not len(trajectory.response_ids):  # No pass has seen it, since it has no tokens.
            trajectory.tokens = {name: np.zeros(0, np.float32) for name in names}

    def estimate() -> list[np.ndarray]:
        return _checked(estimator(list(groups)), trajectories)

    found = cluster.gather_or_raise(estimate if cluster.rank == 0 else list)[0]
    for trajectory, advantage in zip(trajectories, found, strict=True):
        if advantage.ndim:
            trajectory.tokens["advantages"] = advantage
            advantage = advantage.sum(dtype=float) / max(trajectory.loss_mask.sum(), 1)
        trajectory.advantage = float(advantage)


def _checked(returned: Any, trajectories: list[Trajectory]) -> list[np.ndarray]:
    results = list(returned) if isinstance(returned, Iterable) else []
    if len(results) != len(trajectories):
        raise UserError(
            f"{KEY} returned {len(results)} results for the step's {len(trajectories)} "
            "trajectories. Return one flat list, with a number or an array for each, in order."
        )
    return list(map(_advantage, results, trajectories))


def _advantage(result: Any, trajectory: Trajectory) -> np.ndarray:
    mask = trajectory.loss_mask
    with suppress(TypeError, ValueError):
        values = np.array(result.tolist() if hasattr(result, "tolist") else result, float)
        if values.shape == mask.shape:  # What it gives an environment's tokens does not count.
            values = np.where(mask, values, 0).astype(np.float32)
        if values.shape in ((), mask.shape) and np.isfinite(values).all():
            return values
    raise UserError(
        f"{KEY} gave {reprlib.repr(result)} to a trajectory of {len(mask)} tokens. Give each a "
        "finite number, or an array of those with one for each of its response_ids."
    )
