"""One engine spread over several ranks. Each must make the same calls, in the same order."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from glassloop.rollout.engines.base import Completion, Engine, Request


class LockstepEngine:
    """Inside `led`, the first rank of the team makes the calls, and the others repeat them."""

    def __init__(self, engine: Engine, size: int) -> None:
        self._engine = engine
        self._team, _ = dist.new_subgroups(size, backend="gloo")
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
            self._tell("")
            self._leading = False

    def submit(self, request: Request) -> None:
        if self._leading:
            self._unsent.append(("submit", (request,)))
        self._engine.submit(request)

    def poll(self) -> list[Completion]:
        self._tell("poll")
        return self._engine.poll()

    def abort(self, ids: list[str]) -> list[Completion]:
        self._tell("abort", ids)
        return self._engine.abort(ids)

    def sleep(self) -> None:
        self._engine.sleep()

    def sync(self, model: Any, weights: Iterable[tuple[str, Any]]) -> None:
        self._engine.sync(model, weights)

    def close(self) -> None:
        self._engine.close()

    def _tell(self, method: str, *args: Any) -> None:
        if self._leading:
            calls, self._unsent = [*self._unsent, (method, args)], []
            dist.broadcast_object_list([calls], self._leader, self._team)

    def _follow(self) -> None:
        while True:
            received: list[Any] = [None]
            dist.broadcast_object_list(received, self._leader, self._team)
            for method, args in received[0]:
                if not method:
                    return
                getattr(self._engine, method)(*args)
