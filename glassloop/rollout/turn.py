"""One turn of the model. A weight sync or a check for loops splits it into several requests."""

import hashlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace

from glassloop.rollout.engines.base import ABORTED, Completion, Request, Sampling

LOOP_REPEATS = 4
Decode = Callable[[Sequence[int]], str]


def request_seed(run_seed: int, name: str) -> int:
    """A request's seed, the same on any rank. Its name holds the step, group, sample and turn."""
    return int.from_bytes(hashlib.blake2b(f"{run_seed}/{name}".encode(), digest_size=7).digest())


def is_loop(ids: Sequence[int]) -> bool:
    """Whether the tokens are one pattern over and over, at least LOOP_REPEATS times."""
    periods = range(1, len(ids) // LOOP_REPEATS + 1)
    return any(ids[p] == ids[0] and ids[p:] == ids[:-p] for p in periods)


@dataclass
class Turn:
    name: str
    context: list[int]
    sampling: Sampling
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: str = ""

    def play(
        self, run_seed: int, loop_tokens: int | None, decode: Decode
    ) -> Generator[Request, Completion, None]:
        limit = self.sampling.max_new_tokens
        while not self.finish_reason:
            start = len(self.ids)
            end = min(limit, (start // loop_tokens + 1) * loop_tokens) if loop_tokens else limit
            # A continuation gets its own name and seed, or it would repeat the random numbers.
            name = f"{self.name}/{start}" if start else self.name
            sampling = replace(self.sampling, max_new_tokens=end - start)
            seed = request_seed(run_seed, name)
            completion = yield Request(name, self.context + self.ids, sampling, seed)
            self.ids += completion.token_ids
            self.logprobs += completion.logprobs
            self.versions += completion.versions

            reason = completion.finish_reason
            if stop := self._stop_across(start, decode):
                del self.ids[stop:], self.logprobs[stop:], self.versions[stop:]
                reason = "stop"
            if reason == "length" and loop_tokens and len(self.ids) == end < limit:
                reason = "loop" if is_loop(self.ids[-loop_tokens:]) else ABORTED
            self.finish_reason = "" if reason == ABORTED else reason

    def _stop_across(self, start: int, decode: Decode) -> int | None:
        """Find the end of a stop text that began in an earlier request, unseen by the engine."""
        # A token holds at least one byte, so a stop text spans at most this many tokens.
        reach = max((len(text.encode()) for text in self.sampling.stop), default=0) if start else 0
        for end in range(start + 1, min(start + reach, len(self.ids)) + 1):
            written = decode(self.ids[max(start - reach - 1, 0) : end])
            if any(text in written for text in self.sampling.stop):
                return end
        return None


@dataclass
class TokenLog:
    """The tokens that follow a prompt: the model's turns, and the replies between them."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)

    def add_turn(self, turn: Turn, number: int) -> None:
        size = len(turn.ids)
        self.extend(
            TokenLog(turn.ids, turn.logprobs, turn.versions, [True] * size, [number] * size)
        )

    def add_reply(self, ids: list[int]) -> None:
        """A reply has the number and the version of the turn that it answers."""
        size = len(ids)
        versions, turns = self.versions[-1:] * size, self.turns[-1:] * size
        self.extend(TokenLog(ids, [0.0] * size, versions, [False] * size, turns))

    def extend(self, other: "TokenLog") -> None:
        for name, values in vars(other).items():
            getattr(self, name).extend(values)
