"""A run's rollout servers as one engine. Every rank samples, and the first sends the weights."""

import asyncio
import logging
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from glassloop import signals
from glassloop.configs.schema import Config
from glassloop.distributed import Cluster
from glassloop.errors import Halt, UserError
from glassloop.rollout.engines.base import Completion, Request
from glassloop.rollout.engines.scores import SCORES_PATH, decode_scores
from glassloop.rollout.engines.vllm_engine import as_stored
from glassloop.rollout.servers.checks import Needs, holder_name
from glassloop.rollout.servers.connection import Server, ServerFault
from glassloop.rollout.servers.probes import FINGERPRINT, Probe, request_body
from glassloop.rollout.servers.protocol import Info
from glassloop.rollout.servers.requests import RequestQueue, version_label
from glassloop.rollout.servers.transfer import Transfer, in_buckets

log = logging.getLogger(__name__)
T = TypeVar("T")

# Two engines with the same weights differ by less than this on arbitrary tokens, in mean log-prob.
SAME_WEIGHTS = {"float32": 0.005, "float16": 0.05, "bfloat16": 0.25}
LAST_ANSWER_S = 1.0  # After a signal, a server gets so long for each answer.
VALIDATION_REQUESTS = 256  # Validation keeps at least this many on the servers, over all ranks.


class Policy(Protocol):
    """What the servers need of the trained model. Every rank makes the same calls."""

    model: Any

    def weights(self) -> Iterable[tuple[str, Any]]: ...

    def logprobs_of(self, samples: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray: ...


class ServerPool:
    """Call `start` before anything else. The requests themselves run on a thread of their own."""

    def __init__(self, config: Config, needs: Needs, folder: Path, cluster: Cluster) -> None:
        self.version = 0  # The next `sync` gives its weights this one.
        self._settings, self._needs, self._cluster = config.rollout, needs, cluster
        self._run_id, self._holder = cluster.gather((secrets.token_hex(8), holder_name(folder)))[0]
        timeout = self._settings.server_timeout_s
        self._servers = [Server(url, self._run_id, timeout) for url in self._settings.servers]
        own = self._servers if cluster.rank == 0 else []
        self._transfers = [Transfer(server, cluster.device) for server in own]
        self._started = False
        self._refused: set[Server] = set()  # those that answer but do not suit
        self._infos: dict[Server, Info] = {}  # as of the last `stats`
        self._probe_gaps: Future[list[float]] | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="servers", daemon=True)
        self._thread.start()
        for server in self._servers:
            self._begin(server.watch())

    def start(self, policy: Policy, resuming: bool) -> None:
        """Claim the servers. `policy` must still have the weights that they were started with."""
        self._policy, self._fingerprint = policy, policy.logprobs_of([FINGERPRINT])
        self.sync(policy.model, policy.weights())
        self.start_probes([FINGERPRINT])

        def check() -> None:
            for server in self._refused:
                raise UserError(f"The rollout server {server.url} is refused: {server.problem}.")
            if len(self._live()) < (1 if resuming else len(self._servers)):
                raise UserError(
                    f"A rollout server does not take the weights. {self._problems()}\nIt must be "
                    "able to connect to the first rank on any port. Its own output may say more."
                )
            if (gap := self._probe_gap()) is None:
                raise UserError("The rollout servers cannot score tokens. Their output says why.")
            if not gap < SAME_WEIGHTS[self._needs.dtype]:
                raise UserError(
                    "Copying this model's own weights into a rollout server changes its output, so "
                    "it cannot follow training. vLLM does this where it repacks or quantises "
                    "weights, as with experts on a CPU. Remove any quantisation."
                )

        self._cluster.gather_or_raise(check if self._transfers else list)
        self._started = True

    def new_queue(self, validation: bool = False) -> RequestQueue:
        settings, cluster = self._settings, self._cluster
        groups = math.ceil(settings.prompts_per_step / cluster.size)
        limit = groups * settings.samples_per_prompt
        if settings.concurrency or validation:
            total = settings.concurrency or max(limit * cluster.size, VALIDATION_REQUESTS)
            limit = math.ceil(total / cluster.size)
        first = cluster.rank % len(self._servers)  # The ranks prefer different servers.
        servers = self._servers[first:] + self._servers[:first]
        return RequestQueue(servers, self._run_id, limit, self._loop)

    @cached_property
    def _own_queue(self) -> RequestQueue:
        return self.new_queue()

    def submit(self, request: Request) -> None:
        self._own_queue.submit(request)

    def poll(self) -> list[Completion]:
        self._halt_if_none_left()
        return self._own_queue.poll(wait_s=0.05)

    def abort(self, ids: list[str]) -> list[Completion]:
        return []  # A sync needs no abort, so these requests simply run on.

    def sleep(self) -> None:
        """A server has its devices to itself, so it never sleeps."""

    def sync(self, model: Any, weights: Iterable[tuple[str, Any]]) -> None:
        """Send the weights to each server that answers. One that fails is given up."""
        targets = self._on_each([t for t in self._transfers if t.is_due], self._join)
        targets = self._on_each(targets, Transfer.start)
        for bucket in in_buckets(as_stored(model, weights)) if targets else ():
            if signals.pending():  # A server that has only some of the weights stays paused.
                targets = []
                break
            targets = self._on_each(targets, partial(Transfer.send, bucket=bucket))
        deque(weights, maxlen=0)  # Every rank takes part in gathering the shards.
        label = version_label(self._run_id, self.version)
        targets = self._on_each(targets, partial(Transfer.finish, label=label))
        synced = self._cluster.gather([target.server.url for target in targets])[0]
        self._begin(self._sample_only_on(synced)).result()

    def require_one(self) -> None:
        """If a rank has no server left, try them all once more, and then end the run."""
        if all(self._cluster.gather(bool(self._live()))):
            return
        self._cluster.gather_or_raise(signals.check)  # A job's signal ends its servers too.
        if self._settings.sync_weights:
            self._on_each(self._transfers, Transfer.ask_once_more)
            self.sync(self._policy.model, self._policy.weights())
        self._cluster.gather_or_raise(self._halt_if_none_left)

    def start_probes(self, probes: Sequence[Probe]) -> None:
        """The trainer scores them now, and does not wait for the servers to do so."""

        async def gaps() -> list[float]:
            calls = (server.call(SCORES_PATH, body, patient=True) for server in self._live())
            answers = await _answers(map(_unless_stopping, calls))
            scores = [np.concatenate([s.logprobs for s in decode_scores(a)]) for a in answers]
            return [float(np.abs(theirs - ours).mean()) for theirs in scores]

        if probes:
            body, ours = request_body(probes), self._policy.logprobs_of(probes)
            self._probe_gaps = self._begin(gaps()) if self._transfers else None

    def stats(self) -> dict[str, Any]:
        """What has happened since the last call. Only the first rank has the figures."""
        gap, before = self._probe_gap(), dict(self._infos)

        async def ask(transfer: Transfer) -> None:
            self._infos[transfer.server] = await transfer.server.ask_info()

        asked = self._on_each([t for t in self._transfers if t.server.live], ask)
        pairs = [(before[t.server], self._infos[t.server]) for t in asked]
        idle = [(b.idle_s - a.idle_s) / (b.uptime_s - a.uptime_s) for a, b in pairs if b.yours]
        return {
            "live_servers": len(self._live()),
            # Rounding can put a server that was idle all along just above 1.
            "server_wait": min(1.0, float(np.mean(idle))) if idle else None,
            "sync_gap": gap,
        }

    def close(self) -> None:
        async def end() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(transfer.release() for transfer in self._transfers))
            await asyncio.gather(*(server.close() for server in self._servers))

        self._begin(end()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _join(self, transfer: Transfer) -> None:
        """Check and claim a server that is new, or has come back."""
        server = transfer.server
        if server.live:
            return
        info = await server.ask_info()
        problem = self._needs.unmet(info, self._holder)
        gap = np.abs(info.fingerprint - self._fingerprint).mean()
        if not (problem or gap < SAME_WEIGHTS[self._needs.dtype]):
            problem = self._needs.another_model(info, "It has the same shape, but other weights.")
        if problem:
            self._refused.add(server)
            raise ServerFault(problem.rstrip("."))
        await transfer.claim(self._holder, info.workers)
        self._infos[server] = info

    async def _sample_only_on(self, urls: list[str]) -> None:
        for server in self._servers:
            if server.url in urls:
                if self._started and not server.live:
                    log.info(f"The rollout server {server.url} is back, with the current weights.")
                server.live = server.answers = True
            elif server.live and not signals.pending():
                await server.give_up("it did not take the new weights")

    def _on_each(
        self, transfers: list[Transfer], act: Callable[[Transfer], Awaitable[Any]]
    ) -> list[Transfer]:
        """Act on all at once, and return those on which it worked."""

        async def attempt(transfer: Transfer) -> Transfer | None:
            try:
                await _unless_stopping(act(transfer))
            except ServerFault as fault:
                server = transfer.server
                if self._started and not server.live and str(fault) != server.problem:
                    log.warning(f"The rollout server {server.url} cannot be used: {fault}.")
                await server.give_up(str(fault))
                await transfer.close_link()
                return None
            return transfer

        return list(filter(None, self._begin(_answers(map(attempt, transfers))).result()))

    def _probe_gap(self) -> float | None:
        gaps, self._probe_gaps = self._probe_gaps, None
        found = gaps.result() if gaps else []
        return float(np.max(found)) if found else None

    def _begin(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _live(self) -> list[Server]:
        return [server for server in self._servers if server.live]

    def _halt_if_none_left(self) -> None:
        if not self._live():
            signals.check()
            raise Halt(f"No rollout server is left. {self._problems()}")

    def _problems(self) -> str:
        lost = [server for server in self._servers if not server.live]
        return " ".join(f"{s.url}: {s.problem or 'it does not answer'}." for s in lost)


async def _unless_stopping(call: Awaitable[T]) -> T:
    """After a signal, a server that is slow to answer counts as lost, so the run can be saved."""
    task, deadline = asyncio.ensure_future(call), math.inf
    try:
        while not (await asyncio.wait([task], timeout=signals.CHECK_S))[0]:
            if signals.pending():
                deadline = min(deadline, time.monotonic() + LAST_ANSWER_S)
            if time.monotonic() > deadline:
                raise ServerFault("the run is stopping, and cannot wait for it")
        return task.result()
    finally:
        task.cancel()


async def _answers(calls: Iterable[Awaitable[T]]) -> list[T]:
    """The results of those that no server's fault ends."""

    async def attempt(call: Awaitable[T]) -> list[T]:
        with suppress(ServerFault):
            return [await call]
        return []

    attempts = [attempt(asyncio.ensure_future(call)) for call in calls]
    return [result for own in await asyncio.gather(*attempts) for result in own]
