"""The program that a reward process runs: load the rewards, then grade one request at a time."""

import asyncio
import inspect
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from glassloop.errors import UserError
from glassloop.rollout.rewards.loading import load_reward
from glassloop.rollout.rewards.verdicts import as_failure, combine, read_verdict
from glassloop.trajectory import Grade


def serve(connection: Connection) -> None:
    names, sandbox, search_path = connection.recv()
    sys.path += [folder for folder in search_path if folder not in sys.path]
    try:
        rewards = {name: load_reward(name, sandbox) for name in names}
    except UserError as error:
        connection.send(str(error))
        return
    connection.send(None)
    runner = asyncio.Runner()  # one loop for all calls, since async clients are tied to theirs
    while True:
        weights, arguments = connection.recv()
        parts = {name: _call(rewards[name], arguments, runner) for name in weights}
        connection.send(combine(parts, weights))


def _call(reward: Callable[..., Any], arguments: dict[str, Any], runner: asyncio.Runner) -> Grade:
    try:
        returned = reward(**arguments)
        if inspect.isawaitable(returned):
            returned = runner.run(_awaited(returned))
        return read_verdict(returned)
    except BaseException as error:  # sys.exit included
        return Grade(error=as_failure(error))


async def _awaited(pending: Awaitable[Any]) -> Any:
    return await pending


if __name__ == "__main__":
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)  # or a reward's child would hide this process's death
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # if the host runs out of memory, the kernel spares the trainer
    with suppress(EOFError, ConnectionError):
        serve(Connection(descriptor))
