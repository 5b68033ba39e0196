"""What the engine has answered in an unfinished group. A resumed group is played again from it.

An environment's state cannot be saved, but the same turns bring it back. Where it then replies
differently, the request no longer matches, and the episode is sampled on from there.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from glassloop.rollout.engines.base import Completion, Request


@dataclass(frozen=True)
class Part:
    request: Request
    completion: Completion
    seconds: float

    def as_json(self) -> dict[str, Any]:
        return vars(self.completion) | {"request": _digest(self.request), "seconds": self.seconds}


@dataclass
class ReplayLog:
    parts: list[Part] = field(default_factory=list)
    _stored: dict[str, dict[str, Any]] = field(default_factory=dict)  # by request, not yet played

    @classmethod
    def from_json(cls, parts: Iterable[dict[str, Any]]) -> "ReplayLog":
        return cls([], {part["id"]: part for part in parts})

    def as_json(self) -> list[dict[str, Any]]:
        return [*(part.as_json() for part in self.parts), *self._stored.values()]

    def copy(self) -> "ReplayLog":
        return ReplayLog(list(self.parts), dict(self._stored))

    def add(self, part: Part) -> None:
        if part.completion.token_ids:  # else the same request comes again
            self.parts.append(part)

    def replay(self, request: Request) -> Part | None:
        stored = dict(self._stored.pop(request.id, {}))
        if not stored or stored.pop("request") != _digest(request):
            return None
        seconds = stored.pop("seconds")
        return Part(request, Completion(**stored), seconds)


def _digest(request: Request) -> str:
    """Of its context and its settings. It is stored, so the formula must not change."""
    sampling = request.sampling
    values = sampling.max_new_tokens, sampling.temperature, sampling.top_p, sampling.top_k
    text = repr((request.prompt_ids, values, sampling.stop))
    return blake2b(text.encode(), digest_size=8).hexdigest()
