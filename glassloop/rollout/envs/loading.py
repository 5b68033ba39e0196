"""From `rollout.env` to something that makes an environment for each episode."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from glassloop.configs.schema import Config
from glassloop.rollout.envs.calculator import calculator
from glassloop.rollout.envs.python import python
from glassloop.rollout.envs.retry import Retry
from glassloop.rollout.rewards.grader import Grader
from glassloop.rollout.sandbox import Sandbox
from glassloop.trajectory import Problem
from glassloop.user_code import load_callable

BUILT_IN = ("calculator", "python", "retry")


@dataclass(frozen=True)
class Environments:
    make: Callable[[Problem], Any]
    timeout_s: float | None = None  # the built-in ones keep deadlines of their own


def is_users_own(name: str | None) -> bool:
    """Such an environment may supply the prompt and the reward itself."""
    return name is not None and name not in BUILT_IN


def may_change_prompt(name: str | None) -> bool:
    """By its tools, or by an opening of its own."""
    return name not in (None, "retry")


def load_environments(config: Config, grader: Grader | None) -> Environments | None:
    name = config.rollout.env
    if name is None:
        return None
    if name == "calculator":
        tool = calculator()  # it keeps no state, so episodes share it
        return Environments(lambda _: tool)
    if name == "python":
        tool = python(Sandbox(config.sandbox))
        return Environments(lambda _: tool)
    if name == "retry" and grader:
        return Environments(lambda problem: Retry(problem, grader, config.rollout.max_turns))
    env = load_callable(name, "rollout.env", "row", built_in=BUILT_IN)
    # A copy, so that an episode that changes its row changes no other's.
    return Environments(lambda problem: env(deepcopy(problem.row)), config.rollout.env_timeout_s)
