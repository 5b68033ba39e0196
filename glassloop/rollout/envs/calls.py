"""Calls into environments, off the sampler's thread and under a deadline."""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

from glassloop.rollout.rewards.grades import describe_error

Call = Callable[[], Any]


@dataclass(frozen=True)
class Outcome:
    seconds: float
    value: Any = None
    error: str | None = None
    timed_out: bool = False


class Calls:
    """Each episode has a thread of its own, so a call that hangs holds up no other episode."""

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout = timeout_s or math.inf
        self._threads: dict[str, _EpisodeThread] = {}
        self._started: dict[str, float] = {}  # the open calls, oldest first
        self._outcomes: SimpleQueue[tuple[str, Outcome]] = SimpleQueue()

    def start(self, episode: str, call: Call) -> None:
        if episode not in self._threads:
            self._threads[episode] = _EpisodeThread(lambda o: self._outcomes.put((episode, o)))
        self._started[episode] = time.perf_counter()
        self._threads[episode].calls.put(call)

    def poll(self, wait_s: float) -> list[tuple[str, Outcome]]:
        """The calls that have ended or run out of time. An episode makes none after a timeout."""
        ended: list[tuple[str, Outcome]] = []
        with suppress(Empty):
            while self._started:
                episode, outcome = self._outcomes.get(timeout=0 if ended else wait_s)
                if self._started.pop(episode, None) is not None:
                    ended.append((episode, outcome))
        while self._started:
            episode, started = next(iter(self._started.items()))
            if time.perf_counter() - started < self._timeout:
                break
            del self._started[episode]
            self._threads[episode].cancel()
            error = f"timed out after {self._timeout:g} s"
            ended.append((episode, Outcome(self._timeout, error=error, timed_out=True)))
        return ended

    def end(self, episode: str, last: Call) -> None:
        """`last` runs if the thread ever comes free. Python cannot stop a plain call."""
        if thread := self._threads.pop(episode, None):
            thread.calls.put(last)
            thread.calls.put(None)

    def end_all(self, last: dict[str, Call], wait_s: float = 5) -> None:
        threads, deadline = list(self._threads.values()), time.monotonic() + wait_s
        for episode, thread in list(self._threads.items()):
            thread.cancel()
            self.end(episode, last[episode])
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


class _EpisodeThread:
    def __init__(self, report: Callable[[Outcome], None]) -> None:
        self.calls: SimpleQueue[Call | None] = SimpleQueue()
        self._awaited: Future[Any] = Future()
        thread = threading.Thread(target=self._serve, args=[report], daemon=True)
        thread.start()
        self.join = thread.join

    def cancel(self) -> None:
        self._awaited.cancel()

    def _serve(self, report: Callable[[Outcome], None]) -> None:
        while call := self.calls.get():
            started, value, failure = time.perf_counter(), None, None
            try:
                value = call()
                if inspect.isawaitable(value):
                    self._awaited = on_shared_loop(value)
                    value = self._awaited.result()
            except BaseException as error:  # sys.exit included
                failure = describe_error(error)
            report(Outcome(time.perf_counter() - started, value, failure))


async def _guarded(pending: Awaitable[Any]) -> Any:
    try:
        return await pending
    except (SystemExit, KeyboardInterrupt) as error:  # these would end the loop for everyone
        raise RuntimeError(f"{type(error).__name__}({error})") from None


_LOOP_LOCK = threading.Lock()


def on_shared_loop(pending: Awaitable[Any]) -> Future[Any]:
    """One loop for all episodes and steps, since async clients are tied to theirs."""
    with _LOOP_LOCK:
        return asyncio.run_coroutine_threadsafe(_guarded(pending), _start_loop())


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
