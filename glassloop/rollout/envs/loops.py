"""The event loop for users' async code. All episodes share it, as an async client needs."""

import asyncio
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from glassloop.errors import Halt

log = logging.getLogger(__name__)

BLOCKED_S = 5.0  # A loop that does not answer a ping for so long counts as blocked.


def start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError:
        raise Halt(
            f"Cannot start another thread, beside the {threading.active_count():,} that are "
            "running. Each episode may take one, and a tool that hangs keeps its own. Lower "
            "rollout.max_concurrent_episodes, or raise the limits on threads and address space "
            "(`ulimit -u` and `ulimit -v`)."
        ) from None


class DaemonThreads(ThreadPoolExecutor):
    """A call that hangs in an ordinary executor would keep the process from exiting."""

    def __init__(self, most: int = 1) -> None:
        super().__init__(most)
        self._spare, self._lock = most, threading.Lock()
        self._queued: deque[tuple[Future[Any], Callable[[], Any]]] = deque()

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        with self._lock:
            if self._spare:
                threading.Thread(target=self._work, daemon=True).start()
                self._spare -= 1
            self._queued.append((future := Future[Any](), partial(call, *args, **kwargs)))
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queued:
                    self._spare += 1
                    return
                future, call = self._queued.popleft()
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(call())
            except BaseException as error:
                future.set_exception(error)


class _Loop(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._loop = asyncio.new_event_loop()
        # With the default of a few threads, slow tools in `asyncio.to_thread` would wait in line.
        self._loop.set_default_executor(DaemonThreads(1024))
        self._ping: Future[None] | None = None
        self._due, self._warned = 0.0, False
        self.start()

    def run(self) -> None:
        while True:  # A task that calls sys.exit ends only itself, and whatever awaits it.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()

    def submit(self, pending: Awaitable[Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(_guarded(pending), self._loop)

    def ping(self) -> None:
        if not self._ping or self._ping.done():
            self._ping, self._due = self.submit(asyncio.sleep(0)), time.monotonic() + BLOCKED_S

    def is_blocked(self) -> bool:
        if not self._ping or wait([self._ping], max(0, self._due - time.monotonic())).done:
            return False
        if not self._warned:
            self._warned, frame = True, sys._current_frames()[self.ident or 0]
            log.warning(
                f"An async agent blocks the event loop that all share, at line {frame.f_lineno} of "
                f"{frame.f_code.co_filename}. Until it goes on, new agents get another loop. "
                "Await that call, or make the agent a plain function."
            )
        return True


_loops: list[_Loop] = []  # There is a second one only if the first has been blocked.
_lock = threading.Lock()


def _loop(number: int) -> _Loop:
    with _lock:
        if number == len(_loops):
            _loops.append(_Loop())
        return _loops[number]


def on_shared_loop(pending: Awaitable[Any]) -> Future[Any]:
    return _loop(0).submit(pending)


def on_free_loop(pending: Awaitable[Any]) -> Future[Any]:
    """This is the shared loop too, unless that has left a ping unanswered."""
    return next(loop for loop in map(_loop, count()) if not loop.is_blocked()).submit(pending)


def ping_loops() -> None:
    for loop in _loops:
        loop.ping()


async def _guarded(pending: Awaitable[Any]) -> Any:
    try:
        return await pending
    except (SystemExit, KeyboardInterrupt) as error:  # These must not reach whoever waits.
        raise RuntimeError(f"{type(error).__name__}({error})") from None
