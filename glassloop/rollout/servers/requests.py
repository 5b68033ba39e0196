"""Sends sampling requests to the servers, oldest first, and again if their server is lost."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, Queue
from typing import Any

import msgspec

from glassloop.errors import Halt
from glassloop.rollout.engines.base import Completion, Request
from glassloop.rollout.servers.connection import Server, ServerFault

RETRIES = 3  # A server is given up when one request fails on it so many times.
REMEMBERED_GROUPS = 8192


class _Token(msgspec.Struct, gc=False):
    logprob: float


class _Logprobs(msgspec.Struct):
    content: list[_Token]


class _Span(msgspec.Struct):
    version: str
    start: int
    end: int


class _Choice(msgspec.Struct):
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str
    weight_versions: list[_Span]


class _Answer(msgspec.Struct):
    choices: tuple[_Choice]


def version_label(run_id: str, version: int) -> str:
    """A server puts this on the tokens that those weights sample."""
    return f"{run_id}/{version}"


def drain(results: Queue[Any], wait_s: float) -> list[Any]:
    """Take all that another thread has queued, waiting only for the first. Raise a queued error."""
    found: list[Any] = []
    with suppress(Empty):
        while True:
            result = results.get(timeout=0 if found else wait_s)
            if isinstance(result, Exception):
                raise result
            found.append(result)
    return found


class RequestQueue:
    """It has an engine's `submit` and `poll`, and keeps up to `limit` requests on the servers.

    The others wait here and not on a server, where they would begin with older weights.
    """

    def __init__(
        self, servers: Sequence[Server], run_id: str, limit: int, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._servers, self._run_id, self._loop, self.limit = servers, run_id, loop, limit
        self._waiting: asyncio.PriorityQueue[tuple[Any, str, Request]] = asyncio.PriorityQueue()
        self._done: Queue[Completion | Exception] = Queue()
        self._homes: dict[str, Server] = {}  # A group stays where its prompt is cached.
        self._senders = [asyncio.run_coroutine_threadsafe(self._send(), loop) for _ in range(limit)]

    def submit(self, request: Request) -> None:
        age = [int(number) for number in re.findall(r"\d+", request.id)]  # step, group, sample, ...
        self._loop.call_soon_threadsafe(self._waiting.put_nowait, (age, request.id, request))

    def poll(self, wait_s: float = 0) -> list[Completion]:
        return drain(self._done, wait_s)

    def close(self) -> None:
        """A server aborts a request whose connection closes."""
        for sender in self._senders:
            sender.cancel()

    async def _send(self) -> None:
        try:
            while True:
                *_, request = await self._waiting.get()
                self._done.put(await self._complete(request))
        except Exception as error:
            self._done.put(error)

    async def _complete(self, request: Request) -> Completion:
        failures: list[Server] = []
        # There is a limit, since one request may fail everywhere while the servers seem well.
        while len(failures) < RETRIES * (len(self._servers) + 2):
            server = await self._server_for(request.id.partition("/")[0])
            server.requests += 1
            try:
                answer = await server.call("/inference/v1/generate", _body(request), patient=True)
                return self._completion(request, answer)
            except ServerFault as fault:
                problem = f"The rollout server {server.url} cannot sample: {fault}"
                if fault.is_refusal:
                    break
                failures.append(server)
                if server.live and failures.count(server) % RETRIES == 0:
                    await server.give_up(str(fault))
            finally:
                server.requests -= 1
            await asyncio.sleep(0.1)
        raise Halt(f"{problem}\nIts own output may say why.")

    async def _server_for(self, group: str) -> Server:
        while not (live := [server for server in self._servers if server.live]):
            await asyncio.sleep(0.05)  # The trainer finds one again, or ends the run.
        if self._homes.get(group) not in live:
            self._homes[group] = min(live, key=lambda server: server.requests)
            if len(self._homes) > REMEMBERED_GROUPS:
                del self._homes[next(iter(self._homes))]
        return self._homes.get(group, live[0])

    def _completion(self, request: Request, answer: bytes) -> Completion:
        try:
            (choice,) = msgspec.json.decode(answer, type=_Answer).choices
        except msgspec.DecodeError as error:
            raise ServerFault(f"its answer cannot be read: {error}") from None
        versions: list[int] = []
        for span in choice.weight_versions:
            run_id, _, version = span.version.rpartition("/")
            if run_id != self._run_id:
                raise ServerFault("it sampled with weights that this run did not send")
            versions += [int(version)] * (span.end - span.start)
        logprobs = [token.logprob for token in choice.logprobs.content]
        if not len(choice.token_ids) == len(logprobs) == len(versions):
            raise ServerFault("its answer lacks the log-prob or the version of a token")
        return Completion(request.id, choice.token_ids, logprobs, choice.finish_reason, versions)


def _body(request: Request) -> dict[str, Any]:
    settings = request.vllm_settings()
    if request.sampling.stop:  # The server must then decode the tokens, special ones included.
        settings |= {"stop": request.sampling.stop, "detokenize": True}
        settings |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    return {"token_ids": request.prompt_ids, "sampling_params": settings}
