"""From a reward's name to its function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from glassloop.errors import UserError, did_you_mean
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
    where, _, attribute = BUILT_IN.get(name, name).rpartition(":")
    if not where or not attribute:
        raise UserError(
            f"There is no reward called {name!r}.{did_you_mean(name.lower(), BUILT_IN)} "
            f"Use one of {', '.join(BUILT_IN)}, or name your own function as path.py:callable."
        )
    definition = f"def {attribute}(response, answer, row)"
    function = load_callable(where, attribute, "reward", definition)
    if name == "code":
        function = partial(function, sandbox=sandbox)
    try:
        inspect.signature(function).bind(response="", answer=None, row={})
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The reward {name} cannot be called with the keywords response, answer and row "
            f"({error}). Define it as `{definition}`."
        ) from None
    return function
