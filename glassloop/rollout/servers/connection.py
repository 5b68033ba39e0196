"""One rank's HTTP connection to one rollout server. Its coroutines all run on one event loop."""

import asyncio
import json
import logging
from contextlib import suppress
from typing import Any

import aiohttp

from glassloop.rollout.engines.vllm_client import LOCAL_URL, api_key
from glassloop.rollout.servers.protocol import INFO_PATH, RUN_HEADER, TAKEN, Info

log = logging.getLogger(__name__)

PULSE_S = 1.0


class ServerFault(Exception):
    """A request got an error or no answer. `status` is None if there was no answer."""

    def __init__(self, problem: str, status: int | None = None) -> None:
        super().__init__(problem)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the request itself is at fault, so that no server would take it."""
        return 400 <= (self.status or 0) < 500 and self.status not in (408, TAKEN, 429)


class ServerHangs(ServerFault):
    """No answer came in time."""


class Server:
    def __init__(self, url: str, run_id: str, timeout_s: float) -> None:
        self.url, self.timeout_s = url.rstrip("/").removesuffix("/v1"), timeout_s
        self.live = False  # whether it holds the run's current weights, and so may sample
        self.answers = True  # If it does not, a sync does not wait for it.
        self.problem = ""  # why it was last given up
        self.requests = 0  # this rank's open ones
        self._key = api_key()
        self._headers = {RUN_HEADER: run_id}
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"
        self._session: aiohttp.ClientSession | None = None

    async def call(self, path: str, body: Any = None, patient: bool = False) -> bytes:
        """A `patient` request has no time limit. It ends when `watch` gives the server up."""
        if self._session is None:
            # The server closes an idle connection after 5 s, and a request could cross that.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
            self._session = aiohttp.ClientSession(
                connector=connector, headers=self._headers, trust_env=not LOCAL_URL.match(self.url)
            )
        timeout = aiohttp.ClientTimeout(total=None if patient else self.timeout_s)
        method = "GET" if body is None else "POST"
        try:
            request = self._session.request(method, self.url + path, json=body, timeout=timeout)
            async with request as answer:
                content = await answer.read()
        except TimeoutError:
            raise ServerHangs(f"no answer in {self.timeout_s:g} s") from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # Closing a session cancels its name lookups, and with them the requests that wait.
            raise ServerFault("the connection was closed") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ServerFault(f"{type(error).__name__}: {error}") from None
        if answer.status != 200:
            text = content.decode(errors="replace")
            text = text.replace(self._key, "[key]") if self._key else text
            raise ServerFault(f"{path} gave {answer.status} {text:.300}", answer.status)
        return content

    async def ask_info(self) -> Info:
        """Asking also tells the server that this run is still alive."""
        try:
            info = Info(**json.loads(await self.call(INFO_PATH)))
        except (ValueError, TypeError):
            raise ServerFault(f"its answer to {INFO_PATH} is not a rollout server's", 404) from None
        self.answers = True
        return info

    async def watch(self) -> None:
        """Give the server up once it fails twice in a row, hangs, or has forgotten this run."""
        failed = False
        while True:
            was_live = self.live
            try:
                if not (await self.ask_info()).yours and was_live:
                    await self.give_up("it has restarted, or serves another run")
                failed = False
            except ServerFault as fault:
                if was_live and (failed or isinstance(fault, ServerHangs)):
                    await self.give_up(str(fault))
                failed, self.answers = True, False
            await asyncio.sleep(PULSE_S)

    async def give_up(self, problem: str) -> None:
        """Its open requests fail at once, and their senders take them to another server."""
        if self.live:
            log.warning(f"Lost the rollout server {self.url} ({problem}).")
        self.live, self.answers, self.problem = False, False, problem
        await self.close()

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            with suppress(aiohttp.ClientError, OSError):
                await session.close()
