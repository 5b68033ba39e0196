"""Runs the methods of environments under a deadline, so that they never block the sampler."""

import inspect
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, Queue
from typing import Any, NamedTuple

from glassloop.rollout.envs.loops import on_shared_loop, start_thread
from glassloop.rollout.rewards.grades import describe_error

EnvCall = Callable[[], Any]
SHARE_S = 0.1  # Agents share a process, so each gets this much more time for each one ahead of it.


class CallResult(NamedTuple):
    seconds: float
    value: Any = None
    error: str | None = None
    timed_out: bool = False


class EnvRunner:
    """Each episode has a thread of its own, so a call that hangs holds up no other episode."""

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout = timeout_s or math.inf
        self._threads: dict[str, _EpisodeThread] = {}
        self._deadlines: dict[str, float] = {}  # of the unfinished calls, oldest first
        self._results: Queue[tuple[str, CallResult]] = Queue()
        self._closing: set[Future[Any]] = set()  # one for each stopped agent that still cleans up

    def start(self, episode: str, call: EnvCall | Future[Any]) -> None:
        """A future stands for work that runs elsewhere, and so needs no thread."""
        started = time.perf_counter()
        queued_s = SHARE_S * len(self._deadlines) if isinstance(call, Future) else 0
        self._deadlines[episode] = started + queued_s + self._timeout
        if isinstance(call, Future):

            def report(done: Future[Any]) -> None:
                result = CallResult(time.perf_counter() - started, done.result())
                self._results.put((episode, result))

            return call.add_done_callback(report)
        if episode not in self._threads:
            self._threads[episode] = _EpisodeThread(episode, self._results)
        return self._threads[episode].calls.put(call)

    def poll(self, wait_s: float) -> list[tuple[str, CallResult]]:
        """The calls that have ended or run out of time. An episode makes none after a timeout."""
        ended: list[tuple[str, CallResult]] = []
        with suppress(Empty):
            while self._deadlines:
                episode, result = self._results.get(timeout=0 if ended else wait_s)
                if self._deadlines.pop(episode, None) is not None:
                    ended.append((episode, result))
        while self._deadlines:
            episode, deadline = next(iter(self._deadlines.items()))
            if time.perf_counter() < deadline:
                break
            del self._deadlines[episode]
            if thread := self._threads.get(episode):
                thread.awaited.cancel()
            error = f"timed out after {self._timeout:g} s"
            ended.append((episode, CallResult(self._timeout, error=error, timed_out=True)))
        return ended

    def end(self, episode: str, last: EnvCall) -> None:
        """End the thread after the call `last`. Python cannot stop a call that hangs before it."""
        if thread := self._threads.pop(episode, None):
            thread.calls.put(last)
            thread.calls.put(None)
        elif isinstance(closing := last(), Future):
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    def end_all(self, last: dict[str, EnvCall], wait_s: float = 5) -> None:
        threads, deadline = list(self._threads.values()), time.monotonic() + wait_s
        for thread in threads:
            thread.awaited.cancel()
        for episode, call in last.items():
            self.end(episode, call)
        wait(self._closing.copy(), wait_s)
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


class _EpisodeThread(threading.Thread):
    def __init__(self, episode: str, results: Queue[tuple[str, CallResult]]) -> None:
        super().__init__(name=episode, daemon=True)
        self.calls: Queue[EnvCall | None] = Queue()
        self.awaited: Future[Any] = Future()  # the latest async call, which can be cancelled
        self._results = results
        start_thread(self)

    def run(self) -> None:
        while call := self.calls.get():
            started, value, failure = time.perf_counter(), None, None
            try:
                value = call()
                if inspect.isawaitable(value):
                    self.awaited = on_shared_loop(value)
                    value = self.awaited.result()
            except BaseException as error:  # sys.exit included
                failure = describe_error(error)
            result = CallResult(time.perf_counter() - started, value, failure)
            self._results.put((self.name, result))
