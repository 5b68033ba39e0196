"""Turns `rollout.env` or `rollout.agent` into a factory that is called for each episode."""

import logging
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from glassloop.configs.schema import Config, RolloutConfig
from glassloop.errors import UserError
from glassloop.rollout.envs.calculator import calculator
from glassloop.rollout.envs.retry import Retry
from glassloop.rollout.envs.tools import ToolEnv, ToolError
from glassloop.rollout.rewards.grader import Grader
from glassloop.rollout.sandbox import Sandbox
from glassloop.trajectory import Problem
from glassloop.user_code import load_callable

log = logging.getLogger(__name__)

TOOL_ENVS = ("calculator", "python")
BUILT_IN = (*TOOL_ENVS, "retry")


@dataclass
class Environments:
    make: Callable[[Problem], Any]
    timeout_s: float | None = None  # None for the built-in ones, which have their own deadlines
    warned: set[str] = field(default_factory=set)  # what the run has warned of

    def warn_once(self, text: str, topic: str = "") -> None:
        if (topic or text) not in self.warned:
            self.warned.add(topic or text)
            log.warning(text)


def is_users_own(rollout: RolloutConfig) -> bool:
    """Whether the user's code plays the episodes, and so may supply the prompt and the reward."""
    return rollout.has_turns and rollout.env not in BUILT_IN


def may_change_prompt(rollout: RolloutConfig) -> bool:
    """Whether an episode may add tools to the row's prompt, or replace the prompt."""
    return rollout.has_turns and rollout.env != "retry"


def load_environments(config: Config, grader: Grader | None) -> Environments | None:
    name, timeout_s = config.rollout.env, config.rollout.env_timeout_s
    if config.rollout.agent:
        from glassloop.rollout.agents.run import AgentRun  # It imports the HTTP server.
        from glassloop.rollout.agents.server import bypass_proxies

        bypass_proxies()  # The agent's file may make a client when it is imported.
        agent = load_callable(config.rollout.agent, "rollout.agent", "row", "endpoint")
        return Environments(lambda problem: AgentRun(agent, problem, config.model.name), timeout_s)
    if name is None:
        return None
    if name in TOOL_ENVS:  # these keep no state, so all episodes share one
        tool = ToolEnv(calculator) if name == "calculator" else python(Sandbox(config.sandbox))
        return Environments(lambda _: tool)
    if name == "retry" and grader:
        if grader.comparing:
            raise UserError(
                f"rollout.env=retry grades each try alone, but {grader.comparing[0]} compares a "
                "group's responses. Use a reward of one response, or remove rollout.env."
            )
        return Environments(lambda problem: Retry(problem, grader, config.rollout.max_turns))
    env = load_callable(name, "rollout.env", "row", built_in=BUILT_IN)
    # Each episode gets a copy of the row, so that its changes reach no other episode.
    return Environments(lambda problem: env(deepcopy(problem.row)), timeout_s)


def python(sandbox: Sandbox) -> ToolEnv:
    """The `python` tool: runs the model's code in the sandbox, and replies with its output."""

    def python(code: str) -> str:
        """Run a Python program and get what it prints.
        Only the standard library is available, and nothing is kept between calls.

        Args:
            code: The whole program.
        """
        result = sandbox.run(code, echo=True)
        output = "\n".join(filter(None, [result.stdout.rstrip(), result.stderr.rstrip()]))
        if result.failure:
            kind = TimeoutError if result.timed_out else ToolError
            raise kind(f"The program {result.failure}.\n{output}".strip())
        return output or "(no output: print what you want to see)"

    return ToolEnv(python)
