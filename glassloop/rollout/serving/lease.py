"""Lends a rollout server to one run at a time, and tells that run about the server."""

import asyncio
import time
from dataclasses import asdict
from typing import Any

import numpy as np
from fastapi import Request
from fastapi.responses import JSONResponse

from glassloop.rollout.servers import protocol
from glassloop.rollout.servers.probes import FINGERPRINT
from glassloop.rollout.servers.protocol import Info
from glassloop.rollout.serving.scoring import score


class Lease:
    """This ASGI middleware sees every request. It guards against mistakes, and not attacks."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._run_id: str | None = None
        self._holder, self._heard_at = "", -np.inf
        self._first_scores: asyncio.Future[Any] | None = None
        self._started = self._idle_since = time.monotonic()
        self._sampling, self._idle_s = 0, 0.0

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, path = Request(scope, receive), scope["path"]
        run_id, answer = request.headers.get(protocol.RUN_HEADER), self._app
        if path == protocol.INFO_PATH:
            answer = JSONResponse(asdict(await self._info(request, run_id)))
        elif path == protocol.CLAIM_PATH and run_id:
            answer = await self._claim(request, run_id)
        elif run_id and run_id != self._run_id:  # such as after a restart, with the first weights
            answer = JSONResponse("This run does not hold the server.", protocol.TAKEN)
        elif path == protocol.RELEASE_PATH and run_id:
            self._run_id, answer = None, JSONResponse("Released.")
        is_sampling = path == "/inference/v1/generate"
        self._count_requests(is_sampling)
        try:
            await answer(scope, receive, send)
        finally:
            self._count_requests(-is_sampling)

    async def _info(self, request: Request, run_id: str | None) -> Info:
        engine = request.app.state.engine_client
        if self._first_scores is None:  # No run sends weights before it has asked this.
            ids, count = np.concatenate(FINGERPRINT).tolist(), len(FINGERPRINT.response_ids)
            self._first_scores = asyncio.ensure_future(score(engine, ids, count, 0))
        scores = await asyncio.shield(self._first_scores)
        await engine.get_weight_version()  # This waits for the engine, so a hung one is noticed.
        if yours := run_id is not None and run_id == self._run_id:
            self._heard_at = time.monotonic()
        self._count_requests(0)
        config, model = engine.vllm_config, engine.model_config
        return Info(
            model=model.model,
            shape=protocol.shape_of(model.hf_config),
            fingerprint=scores.logprobs.tolist(),
            dtype=str(model.dtype).removeprefix("torch."),
            device=config.device_config.device_type,
            context=model.max_model_len,
            workers=config.parallel_config.world_size_across_dp,
            holder=self._current_holder(),
            yours=yours,
            uptime_s=self._idle_since - self._started,  # at the same instant as `idle_s`
            idle_s=self._idle_s,
        )

    async def _claim(self, request: Request, run_id: str) -> JSONResponse:
        holder, engine = str((await request.json())["holder"]), request.app.state.engine_client
        if self._current_holder() not in (None, holder):
            return JSONResponse(f"It serves another run, {self._holder}.", protocol.TAKEN)
        self._run_id, self._holder, self._heard_at = run_id, holder, time.monotonic()
        await engine.pause_generation(mode="abort")
        await engine.collective_rpc("forget_trainer")
        return JSONResponse("Claimed.")

    def _current_holder(self) -> str | None:
        alive = self._run_id and time.monotonic() - self._heard_at < protocol.LEASE_S
        return self._holder if alive else None

    def _count_requests(self, change: int) -> None:
        now = time.monotonic()
        if not self._sampling:
            self._idle_s += now - self._idle_since
        self._sampling, self._idle_since = self._sampling + change, now
