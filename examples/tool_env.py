"""An environment with a tool. A turn without a call is the answer, which reward.name grades.

glassloop train quickstart rollout.env=examples/tool_env.py:with_tools rollout.max_new_tokens=48
"""

from glassloop import ToolEnv


def add(a: int, b: int) -> int:
    """Add two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def with_tools(row: dict) -> ToolEnv:
    """This is called for each episode, so a tool that is defined here can use the row."""
    return ToolEnv(add)
