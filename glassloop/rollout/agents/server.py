"""The HTTP side of the endpoint. Each process has one server, which tells episodes by their key."""

import asyncio
import json
import os
import resource
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from secrets import token_urlsafe
from typing import Any, Protocol
from urllib.request import getproxies

from aiohttp import web

from glassloop.rollout.agents.api import MAX_REQUEST_BYTES, Answer, ApiError, ChatRequest

HOST = "127.0.0.1"
UNKNOWN_KEY_DELAY_S = 0.5  # It keeps an agent that outlives its episode from asking in a busy loop.


class Guest(Protocol):
    """An episode, as the server sees it."""

    model: str

    def ask(self, request: ChatRequest, size: int) -> Future[Answer]: ...


def ended() -> ApiError:
    return ApiError("This key is unknown, or its episode has ended.", "invalid_api_key", 401)


class ChatServer:
    """It has a thread and an event loop of its own, which no agent can block."""

    def __init__(self) -> None:
        # By key: the episode, and the answers that it has yet to fetch, by their request's body.
        self._guests: dict[str, tuple[Guest, dict[bytes, list[asyncio.Future[Answer]]]]] = {}
        listener = socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)
        self.base_url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="endpoint", daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._serve(listener), loop).result()

    def admit(self, guest: Guest) -> str:
        self._guests[key := f"sk-{token_urlsafe(24)}"] = guest, {}
        return key

    def dismiss(self, key: str) -> None:
        self._guests.pop(key, None)

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # A handler is cancelled when its client goes away. An idle connection is closed in time.
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, keepalive_timeout=30
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            return await self._route(request)
        except ApiError as error:
            return web.json_response(error.body, status=error.status)

    async def _route(self, request: web.Request) -> web.Response:
        headers = request.headers
        key = headers.get("api-key") or headers.get("Authorization", "").partition(" ")[2]
        if not (known := self._guests.get(key)):
            await asyncio.sleep(UNKNOWN_KEY_DELAY_S)
            raise ended()
        guest, unfetched = known
        if (request.method, request.path) == ("GET", "/v1/models"):
            model = {"id": guest.model, "object": "model", "created": 0, "owned_by": "glassloop"}
            return web.json_response({"object": "list", "data": [model]})
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            text = (
                f"There is no {request.method} {request.path:.80}. Use POST /v1/chat/completions."
            )
            raise ApiError(text, "unknown_url", 404)
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            text = f"A request may have at most {MAX_REQUEST_BYTES // 2**20} MiB."
            raise ApiError(text, "request_too_large", 413) from None
        chat = ChatRequest.parse(body)

        # A client that timed out, as it may during a long update, sends its request again. It then
        # gets the first one's answer, or the episode would hold a turn that the agent never saw.
        earlier = unfetched.get(body)
        pending = earlier.pop(0) if earlier else asyncio.wrap_future(guest.ask(chat, len(body)))
        try:
            answer = await asyncio.shield(pending)
        except asyncio.CancelledError:
            unfetched.setdefault(body, []).append(pending)
            pending.add_done_callback(asyncio.Future.exception)  # Nobody may ever read its error.
            raise
        return _streamed(answer, chat) if chat.stream else web.json_response(answer.whole())


def _streamed(answer: Answer, request: ChatRequest) -> web.Response:
    options: dict[str, Any] = request.stream_options or {}
    events = [*map(json.dumps, answer.chunks(bool(options.get("include_usage")))), "[DONE]"]
    text = "".join(f"data: {event}\n\n" for event in events)
    return web.Response(text=text, content_type="text/event-stream")


@cache
def chat_server() -> ChatServer:
    # Each agent takes two sockets, and the usual soft limit is 1,024 open files.
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return ChatServer()


def bypass_proxies() -> None:
    """HTTP clients would send even a request for loopback to a proxy that the environment names."""
    proxies = getproxies()
    if proxies.keys() - {"no"} and not {"*", HOST}.intersection(proxies.get("no", "").split(",")):
        exempt = ",".join(filter(None, [proxies.get("no"), HOST]))
        os.environ.update(no_proxy=exempt, NO_PROXY=exempt)
