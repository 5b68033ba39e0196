"""Logs the engine's completions for an unfinished group, so that a resume can replay them.

An environment's state cannot be saved, but replaying the same turns restores it. If it replies
differently, the next request no longer matches the log, and sampling takes over from there.
"""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, NamedTuple

from glassloop.rollout.engines.base import Completion, Request


class LogEntry(NamedTuple):
    request: Request
    completion: Completion
    seconds: float


class ReplayLog:
    def __init__(self) -> None:
        self._entries: list[LogEntry] = []
        self._stored: dict[str, dict[str, Any]] = {}  # entries yet to be replayed, by request id

    @classmethod
    def from_json(cls, entries: Iterable[dict[str, Any]]) -> "ReplayLog":
        log = cls()
        log._stored = {entry["id"]: entry for entry in entries}
        return log

    def as_json(self) -> list[dict[str, Any]]:
        played = [vars(c) | {"request": _digest(r), "seconds": s} for r, c, s in self._entries]
        return [*played, *self._stored.values()]

    def copy(self) -> "ReplayLog":
        log = self.from_json(self._stored.values())
        log._entries = list(self._entries)
        return log

    def add(self, entry: LogEntry) -> None:
        if entry.completion.token_ids:  # a request that got no tokens is simply sent again
            self._entries.append(entry)

    def replay(self, request: Request) -> LogEntry | None:
        stored = dict(self._stored.pop(request.id, {}))
        if not stored or stored.pop("request") != _digest(request):
            return None
        seconds = stored.pop("seconds")
        return LogEntry(request, Completion(**stored), seconds)


def _digest(request: Request) -> str:
    """A hash of the prompt and the settings. Checkpoints hold it, so it must never change."""
    sampling = request.sampling
    values = sampling.max_new_tokens, sampling.temperature, sampling.top_p, sampling.top_k
    text = repr((request.prompt_ids, values, sampling.stop))
    return blake2b(text.encode(), digest_size=8).hexdigest()
