"""Runs model-written Python away from the user's files and network."""

from glassloop.rollout.sandbox.runner import (
    START_LIMIT_S,
    Run,
    Sandbox,
    SandboxError,
    share_of_cores,
)

__all__ = ["START_LIMIT_S", "Run", "Sandbox", "SandboxError", "share_of_cores"]
