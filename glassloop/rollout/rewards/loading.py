"""From a reward's name to its function."""

from collections.abc import Callable
from functools import partial
from typing import Any

from glassloop.rollout.sandbox import Sandbox
from glassloop.user_code import load_callable

BUILT_IN = {
    "math": "glassloop.rollout.rewards.maths:math_reward",
    "choice": "glassloop.rollout.rewards.choice:choice_reward",
    "exact": "glassloop.rollout.rewards.exact:exact_reward",
    "code": "glassloop.rollout.rewards.code:code_reward",
    "basics": "glassloop.rollout.data.tasks:basics_reward",
}


def load_reward(name: str, sandbox: Sandbox | None = None) -> Callable[..., Any]:
    """The function behind a built-in name, `path.py:callable` or `package.module:callable`."""
    given = "response", "answer", "row", *["sandbox"] * (name == "code")
    function = load_callable(
        BUILT_IN.get(name, name), "reward.name", *given, built_in=tuple(BUILT_IN), by_keyword=True
    )
    return partial(function, sandbox=sandbox) if name == "code" else function
