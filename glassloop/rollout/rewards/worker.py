"""The program that a reward worker runs: it loads the rewards, then grades requests in turn."""

import asyncio
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from glassloop.errors import UserError
from glassloop.rollout.rewards.grades import describe_error, to_grade
from glassloop.rollout.sandbox import Sandbox
from glassloop.trajectory import Grade
from glassloop.user_code import load_callable

BUILT_IN = {
    "math": "glassloop.rollout.rewards.maths:math_reward",
    "choice": "glassloop.rollout.rewards.choice:choice_reward",
    "exact": "glassloop.rollout.rewards.exact:exact_reward",
    "code": "glassloop.rollout.rewards.code:code_reward",
    "basics": "glassloop.rollout.data.tasks:basics_reward",
}


def serve(connection: Connection) -> None:
    names, sandbox, search_path = connection.recv()
    sys.path += [folder for folder in search_path if folder not in sys.path]
    try:
        rewards = {name: _load(name, sandbox) for name in names}
    except UserError as error:
        connection.send(str(error))
        return
    connection.send(None)
    runner = asyncio.Runner()  # all calls share one event loop, since an async client needs that
    while True:
        name, arguments = connection.recv()
        connection.send(_call(rewards[name], arguments, runner))


def _load(name: str, sandbox: Sandbox | None) -> Callable[..., Any]:
    """The function behind a built-in name, `path.py:callable` or `package.module:callable`."""
    extra = {"sandbox": sandbox} if name == "code" else {}
    path, given = BUILT_IN.get(name, name), ("response", "answer", "row", *extra)
    function = load_callable(path, "reward.name", *given, built_in=tuple(BUILT_IN), by_keyword=True)
    return partial(function, **extra)


def _call(reward: Callable[..., Any], arguments: dict[str, Any], runner: asyncio.Runner) -> Grade:
    try:
        returned = reward(**arguments)
        if inspect.isawaitable(returned):
            returned = runner.run(asyncio.wait_for(returned, None))  # `run` takes only coroutines
        return to_grade(returned)
    except BaseException as error:  # sys.exit included
        return Grade(error=describe_error(error))


if __name__ == "__main__":
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)  # or a reward's child would hide this process's death
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # if the host runs out of memory, the kernel spares the trainer
    with suppress(EOFError, ConnectionError):
        serve(Connection(descriptor))
