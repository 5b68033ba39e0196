"""A tensor-parallel engine, on which all its ranks must make the same calls in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from glassloop.rollout.engines.base import Completion, Engine, Request


class LockstepEngine:
    """Inside `led`, the first of the engine's ranks makes the calls, and the others repeat them."""

    def __init__(self, engine: Engine, size: int) -> None:
        self._engine = engine
        # Every rank makes these calls by itself, so they need no broadcast.
        self.sleep, self.sync, self.close = engine.sleep, engine.sync, engine.close
        self._group, _ = dist.new_subgroups(size, backend="gloo")
        self._leader = dist.get_rank() // size * size
        self._leading = False
        self._unsent: list[tuple[str, tuple[Any, ...]]] = []

    @contextmanager
    def led(self) -> Iterator[None]:
        """On the other ranks, the block runs once the leader has left it."""
        if dist.get_rank() != self._leader:
            self._follow()
            yield
            return
        self._leading = True
        try:
            yield
        finally:
            self._broadcast("")  # the empty method name releases the other ranks
            self._leading = False

    def submit(self, request: Request) -> None:
        if self._leading:
            self._unsent.append(("submit", (request,)))
        self._engine.submit(request)

    def poll(self) -> list[Completion]:
        self._broadcast("poll")
        return self._engine.poll()

    def abort(self, ids: list[str]) -> list[Completion]:
        self._broadcast("abort", ids)
        return self._engine.abort(ids)

    def _broadcast(self, method: str, *args: Any) -> None:
        if self._leading:
            calls, self._unsent = [*self._unsent, (method, args)], []
            dist.broadcast_object_list([calls], self._leader, self._group)

    def _follow(self) -> None:
        while True:
            received: list[Any] = [None]
            dist.broadcast_object_list(received, self._leader, self._group)
            for method, args in received[0]:
                if not method:
                    return
                getattr(self._engine, method)(*args)
