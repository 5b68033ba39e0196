"""Runs a user's agent for one episode, and queues what it does for that episode to take up."""

import asyncio
import ctypes
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from glassloop.rollout.agents.api import Answer, ChatRequest
from glassloop.rollout.agents.server import chat_server, ended
from glassloop.rollout.envs.loops import on_free_loop, start_thread
from glassloop.rollout.rewards.grades import describe_error
from glassloop.trajectory import Message, Problem


@dataclass(frozen=True)
class Endpoint:
    """Where an agent asks the model that is being trained."""

    base_url: str
    api_key: str = field(repr=False)  # It is this episode's alone, and ends with it.
    model: str
    messages: list[Message]  # the row's prompt, as the `data` settings make it


class Asked(NamedTuple):
    request: ChatRequest
    size: int  # in bytes
    answer: Future[Answer]


class Returned(NamedTuple):
    value: Any = None
    error: str | None = None


@cache
def _start_lock(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


class AgentRun:
    """A plain agent gets a thread, and an async one a task on the shared event loop."""

    def __init__(self, agent: Callable[..., Any], problem: Problem, model: str) -> None:
        self.model, self._lock = model, threading.RLock()
        self._events: deque[Asked | Returned] = deque()
        self._waiting: Future[Asked | Returned] | None = None
        self._unanswered: set[Future[Answer]] = set()
        self._over, self._closed = Future[None](), False  # whether the agent and the episode ended
        self._task: Future[None] | None = None
        self._thread: threading.Thread | None = None
        self._key = chat_server().admit(self)
        messages = deepcopy(problem.messages) if problem.prompt else []
        endpoint = Endpoint(chat_server().base_url, self._key, model, messages)
        call = lambda: agent(deepcopy(problem.row), endpoint)  # noqa: E731
        if any(map(inspect.iscoroutinefunction, (agent, type(agent).__call__))):
            self._task = on_free_loop(self._await(call))
        else:
            self._thread = threading.Thread(target=self._call, args=[call], daemon=True)
            start_thread(self._thread)

    @property
    def has_ended(self) -> bool:
        return self._over.done()

    def next_event(self) -> Future[Asked | Returned]:
        """The oldest request, or what the agent returned."""
        with self._lock:
            event = self._waiting = Future[Asked | Returned]()
            self._hand_over()
        return event

    def ask(self, request: ChatRequest, size: int) -> Future[Answer]:
        with self._lock:
            if self._closed or self.has_ended:
                raise ended()
            self._unanswered.add(answer := Future[Answer]())
            answer.add_done_callback(self._unanswered.discard)
            self._events.append(Asked(request, size, answer))
            self._hand_over()
        return answer

    def close(self) -> Future[None]:
        """End the key, and stop the agent. The future is done once the agent has cleaned up."""
        chat_server().dismiss(self._key)
        with self._lock:
            self._closed = True
            if self._task:
                self._task.cancel()
            elif self._thread and not self.has_ended:
                # A thread that spins would slow all others for good. This raises SystemExit in it.
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
            # The error comes second, or the stop could land in the clean-up that follows it.
            for answer in list(self._unanswered):
                answer.set_exception(ended())
        return self._over

    def _call(self, call: Callable[[], Any]) -> None:
        with suppress(SystemExit):  # `close` may raise it at any line.
            try:
                value = call()
            except BaseException as error:
                return self._end(Returned(error=describe_error(error)))
            if not inspect.isawaitable(value):
                return self._end(Returned(value))
            with self._lock:  # It was an async function behind a plain one.
                self._task = on_free_loop(self._await(lambda: value))
        return None

    async def _await(self, call: Callable[[], Awaitable[Any]]) -> None:
        try:
            # Making a client blocks the loop for a moment. If all agents did so in one go, the
            # first ones' connections would time out, so they start one at a time.
            async with _start_lock(asyncio.get_running_loop()):
                await asyncio.sleep(0)
            self._end(Returned(await call()))
        except BaseException as error:
            self._end(Returned(error=describe_error(error)))

    def _end(self, returned: Returned) -> None:
        """Requests that are still queued are dropped, since nobody waits for their answers."""
        with self._lock:
            self._events = deque([returned])
            self._over.set_result(None)
            self._hand_over()

    def _hand_over(self) -> None:
        if self._waiting and self._events and not self._closed:
            waiting, self._waiting = self._waiting, None
            waiting.set_result(self._events.popleft())
