"""From grades to rewards, and from each group's rewards to advantages."""

import math
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean, stdev
from typing import Any

from glassloop.configs.schema import Config
from glassloop.errors import UserError
from glassloop.trajectory import Group, Trajectory
from glassloop.user_code import load_callable


def assign_advantages(group: Group, config: Config) -> None:
    """Set each trajectory's reward and advantage. All its tokens share that advantage."""
    rewards = [_reward(trajectory, config) for trajectory in group.trajectories]
    if estimator := custom_estimator(config):
        advantages = _custom_advantages(estimator, rewards, group)
    else:
        advantages = group_advantages(rewards, config.objective.normalize_advantages)
    for trajectory, reward, advantage in zip(group.trajectories, rewards, advantages, strict=True):
        trajectory.reward, trajectory.advantage = reward, advantage


def group_advantages(rewards: Sequence[float | None], normalize: bool) -> list[float]:
    """GRPO's A = (R - mean) / (std + 1e-6). A sample without a reward is left out, and gets 0."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:  # An exact 0 lets these samples skip the backward pass.
        return [0.0] * len(rewards)
    mean = fmean(known)
    scale = stdev(known) + 1e-6 if normalize else 1.0
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def _reward(trajectory: Trajectory, config: Config) -> float | None:
    """The grade's score minus the length penalty."""
    grade, reward = trajectory.grade, config.reward
    score = grade.score if grade.error is None else reward.failure_reward
    if score is None:
        return None
    limit = config.rollout.response_limit()
    length = limit if trajectory.finish_reason == "loop" else len(trajectory.response_ids)
    return score - reward.overlong_penalty * overlong_penalty(length, limit, reward.overlong_buffer)


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's soft limit: 0 up to `limit - buffer` tokens, then rising linearly to 1 at `limit`."""
    return max(0, length - (limit - buffer)) / buffer if buffer else 0.0


def has_signal(group: Group) -> bool:
    """Whether the scores differ. A length penalty alone does not make a group worth keeping."""
    return len({trajectory.grade.score for trajectory in group.trajectories} - {None}) > 1


def custom_estimator(config: Config) -> Callable[..., Any] | None:
    name = config.objective.advantage
    return load_callable(name, "objective.advantage", "rewards", "trajectories") if name else None


def _custom_advantages(
    estimator: Callable[..., Any], rewards: Sequence[float | None], group: Group
) -> list[float]:
    """The user's estimator sees only the samples that have a reward. The others get 0."""
    known = [i for i, reward in enumerate(rewards) if reward is not None]
    given = known and estimator([rewards[i] for i in known], [group.trajectories[i] for i in known])
    with suppress(TypeError, ValueError):
        found = dict(zip(known, map(float, given), strict=True))
        if all(map(math.isfinite, found.values())):
            return [found.get(i, 0.0) for i in range(len(rewards))]
    raise UserError(
        f"objective.advantage gave {reprlib.repr(given)} for the rewards {rewards}. "
        f"Return a finite number for each of the {len(known)} that it is given."
    )
