"""The program that a reward worker runs: it loads the rewards, and then grades each call."""

import asyncio
import os
import pickle
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from glassloop.errors import UserError
from glassloop.rollout.rewards.forms import Call, Reward
from glassloop.rollout.rewards.grades import describe_error, late
from glassloop.rollout.sandbox import Sandbox
from glassloop.user_code import load_callable

BUILT_IN = {
    "math": "glassloop.rollout.rewards.maths:math_reward",
    "choice": "glassloop.rollout.rewards.choice:choice_reward",
    "exact": "glassloop.rollout.rewards.exact:exact_reward",
    "code": "glassloop.rollout.rewards.code:code_reward",
    "basics": "glassloop.rollout.data.tasks:basics_reward",
}
TICKS = 20  # An async call's deadline is counted in so many parts.


@dataclass(frozen=True)
class Setup:
    """The first message to a worker."""

    names: list[str]
    args: dict[str, Any]
    sandbox: Sandbox | None
    search_path: list[str]
    pickled: dict[str, bytes]  # the rewards that were given as Python objects


class Overlap(NamedTuple):
    """After this message, the worker runs many async calls at once."""

    concurrency: int
    timeout_s: float


def serve(connection: Connection) -> None:
    setup: Setup = connection.recv()
    sys.path += [folder for folder in setup.search_path if folder not in sys.path]
    try:
        rewards = {name: _load(name, setup) for name in setup.names}
    except UserError as error:
        connection.send(str(error))
        return
    connection.send({name: reward.form for name, reward in rewards.items()})
    runner = asyncio.Runner()  # All calls share one event loop, since an async client needs that.
    while not isinstance(call := connection.recv(), Overlap):
        connection.send(rewards[call.name].grade(_for(call), runner))
    runner.run(_overlap(connection, rewards, call))


def _load(name: str, setup: Setup) -> Reward:
    if name in setup.pickled:
        try:
            function = pickle.loads(setup.pickled[name])
        except Exception as error:
            raise UserError(f"Loading {name} in a worker {describe_error(error)}.") from None
    else:
        function = load_callable(BUILT_IN.get(name, name), "reward.name", built_in=tuple(BUILT_IN))
    own = {"sandbox": setup.sandbox} if name == "code" else {}
    return Reward(name, function, own if name in BUILT_IN else setup.args)


def _for(call: Call) -> Call:
    """Only the built-in rewards get a turn's text with its template's marks."""
    if call.name in BUILT_IN:
        return call
    return call._replace(responses=[replace(r, text=str(r.text)) for r in call.responses])


async def _overlap(connection: Connection, rewards: dict[str, Reward], limits: Overlap) -> None:
    loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(limits.concurrency)

    async def answer(number: int, call: Call) -> None:
        timeout_s = limits.timeout_s * len(call.responses)
        async with slots:
            task = loop.create_task(rewards[call.name].grade_async(_for(call)))
            # Time in which another call blocks the loop costs this one a tick at most.
            for _ in range(TICKS):
                if (await asyncio.wait([task], timeout=timeout_s / TICKS))[0]:
                    connection.send((number, task.result()))
                    return
            task.cancel()
            connection.send((number, [late(timeout_s)] * len(call.responses)))

    def receive() -> None:
        try:
            while True:
                asyncio.run_coroutine_threadsafe(answer(*connection.recv()), loop)
        finally:
            os._exit(1)

    threading.Thread(target=receive, daemon=True).start()
    while True:
        connection.send(None)  # The trainer takes silence to mean that a call blocks the loop.
        await asyncio.sleep(limits.timeout_s / TICKS)


if __name__ == "__main__":
    from glassloop.rollout.rewards.workers import main  # The messages name this module's classes.

    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)  # or a reward's child would hide this process's death
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # if the host runs out of memory, the kernel spares the trainer
    with suppress(EOFError, ConnectionError):
        main.serve(Connection(descriptor))
