"""One server's part in a weight sync, through vLLM's own routes. Only the first rank does this."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from glassloop.rollout.envs.loops import DaemonThreads
from glassloop.rollout.servers.checks import START_TIMEOUT_S
from glassloop.rollout.servers.connection import Server, ServerFault
from glassloop.rollout.servers.links import Link
from glassloop.rollout.servers.protocol import CLAIM_PATH, RELEASE_PATH

# Weights are gathered from their shards and sent in buckets, so no rank ever holds them all.
BUCKET_BYTES = 256 << 20
Bucket = dict[str, Tensor]


def in_buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[Bucket]:
    bucket, size = {}, 0
    for name, tensor in weights:
        bucket[name], size = tensor.contiguous(), size + tensor.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket


class Transfer:
    def __init__(self, server: Server, device: torch.device) -> None:
        self.server, self._device = server, device
        self._link: Link | None = None
        self._claims = 0  # those since its last whole transfer
        self._not_before = 0.0

    @property
    def is_due(self) -> bool:
        """A failing transfer holds up the run, so such a server is tried less and less often."""
        return self.server.answers and time.monotonic() >= self._not_before

    async def ask_once_more(self) -> None:
        """No server is left, so this one's turn comes at once if it answers."""
        self._not_before = 0.0
        with suppress(TimeoutError, ServerFault):
            await asyncio.wait_for(self.server.ask_info(), START_TIMEOUT_S)

    async def claim(self, holder: str, workers: int) -> None:
        """The server drops all that it was doing, and stays paused until `finish`."""
        server = self.server
        self._claims += 1
        self._not_before = time.monotonic() + server.timeout_s * 2**self._claims
        await self.close_link()
        await server.call(CLAIM_PATH, {"holder": holder})
        try:
            self._link = link = Link(server.url, workers, self._device, server.timeout_s)
        except OSError as error:
            raise ServerFault(f"no IPv4 address leads to it: {error}") from None
        await self._with_server(
            "/init_weight_transfer_engine", {"init_info": link.init_info}, link.open
        )

    async def start(self) -> None:
        # Running requests are kept. Their cached keys and values are not, so each reads its tokens
        # again, and every later log-prob is exactly that of the new weights.
        await self.server.call("/pause?mode=keep&clear_cache=true", {})
        await self.server.call("/start_weight_update", {})

    async def send(self, bucket: Bucket) -> None:
        tensors, link = list(bucket.values()), self._link
        assert link
        described = {
            "names": list(bucket),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
        }
        body = {"update_info": described}
        await self._with_server("/update_weights", body, lambda: link.send(tensors))

    async def finish(self, label: str) -> None:
        await self.server.call("/finish_weight_update", {"weight_version": label})
        await self.server.call("/resume", {})
        self._claims, self._not_before = 0, 0.0

    async def release(self) -> None:
        if self.server.live or self._claims:
            with suppress(ServerFault, TimeoutError):
                await asyncio.wait_for(self.server.call(RELEASE_PATH, {}), 2)
        await self.close_link()

    async def close_link(self) -> None:
        link, self._link = self._link, None
        if link:
            await _in_thread(link.close)

    async def _with_server(self, path: str, body: dict[str, Any], own: Callable[[], None]) -> None:
        """The request returns once both ends of the link have done their part."""
        try:
            await asyncio.gather(_in_thread(own), self.server.call(path, body))
        except (RuntimeError, OSError) as error:  # from gloo or NCCL
            raise ServerFault(f"the weight transfer failed: {error!s:.300}") from None


def _in_thread(work: Callable[[], None]) -> "asyncio.Future[None]":
    """asyncio's own thread would keep the process alive while it waits for a dead server."""
    return asyncio.wrap_future(DaemonThreads().submit(work))
