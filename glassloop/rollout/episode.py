"""One episode, written as a generator: it yields what it waits for, and is sent the result."""

import hashlib
import reprlib
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glassloop.configs.schema import Config
from glassloop.rollout.chat import TemplateFailure
from glassloop.rollout.codec import Codec
from glassloop.rollout.engine import Completion, Request, Sampling
from glassloop.rollout.envs.calls import Call, Outcome
from glassloop.rollout.envs.loading import Environments
from glassloop.rollout.rewards.verdicts import as_text, read_verdict, with_threshold
from glassloop.trajectory import Exchange, Grade, Group, Message, Trajectory

Waits = Generator[Request | Call, Any, Any]


def request_seed(run_seed: int, group_id: str, repetition: int, turn: int = 0) -> int:
    """A stream for each request, whichever rank serves it. The group's id holds the step."""
    digest = hashlib.blake2b(f"{run_seed}/{group_id}/{repetition}/{turn}".encode(), digest_size=7)
    return int.from_bytes(digest.digest())


@dataclass(frozen=True)
class Rules:
    """What the episodes of one rollout have in common."""

    config: Config
    codec: Codec
    envs: Environments | None
    sampling: Sampling
    max_len: int  # of the engine's context
    policy_version: int


class _Failure(Exception):
    """The environment cannot go on. Its text completes "the environment ..."."""

    def __init__(self, text: str, timed_out: bool = False) -> None:
        super().__init__(text)
        self.timed_out = timed_out


class Episode:
    def __init__(self, rules: Rules, group: Group, repetition: int) -> None:
        self.name, self.group = f"{group.group_id}/{repetition}", group
        self.verdict: Grade | None = None  # the environment's, which stands in for the reward's
        self._rules, self._repetition = rules, repetition
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._written: list[bool] = []
        self._turns: list[int] = []
        self._turn_count, self._seconds, self._finish_reason = 0, 0.0, "length"
        self._env: Any = None
        self._exchange: Exchange | None = None

    def play(self) -> Waits:
        envs = self._rules.envs
        if envs is None:
            yield from self._speak(self.group.prompt_ids, self._rules.sampling.max_new_tokens)
            return
        exchange = self._exchange = Exchange(self._rules.codec.opening(self.group.problem))
        try:
            self._env = yield from self._call(exchange, lambda: envs.make(self.group.problem))
            yield from self._open(exchange)
            yield from self._converse(exchange)
        except TemplateFailure as error:
            self._fail(exchange, _Failure(f"gave messages that the template refuses: {error}"))
        except _Failure as failure:
            self._fail(exchange, failure)
        if self._finish_reason != "timeout":
            closed: Outcome = yield self.close
            exchange.errors += closed.error is not None and not closed.timed_out
            exchange.timeouts += closed.timed_out

    def close(self) -> Any:
        env, self._env = self._env, None
        return env.close() if hasattr(env, "close") else None

    def trajectory(self) -> Trajectory:
        if self._exchange:
            self._exchange.turns = np.array(self._turns, np.int32)
        return Trajectory(
            repetition_id=self._repetition,
            response=self._rules.codec.response_text(self._ids),
            response_ids=np.array(self._ids, np.int32),
            rollout_logprobs=np.array(self._logprobs, np.float32),
            loss_mask=np.array(self._written, bool),
            finish_reason=self._finish_reason,
            policy_version=self._rules.policy_version,
            num_turns=self._turn_count,
            seconds=self._seconds,
            exchange=self._exchange,
            grade=self.verdict or Grade(),
        )

    def _open(self, exchange: Exchange) -> Waits:
        given = yield from self._call(exchange, lambda: self._env.reset())
        tools = yield from self._call(exchange, lambda: _tools_of(self._env))
        own, messages = exchange.opening, _messages(given)
        if not messages and not self.group.problem.prompt:
            raise _Failure("gave no first message, and the row has no prompt")
        if messages or tools:
            plain = not own.templated and not isinstance(given, list)
            exchange.opening = self._rules.codec.chat.opening(
                messages or own.messages, tools, plain
            )

    def _converse(self, exchange: Exchange) -> Waits:
        rules, opening = self._rules, exchange.opening
        rollout, per_turn = rules.config.rollout, rules.sampling.max_new_tokens
        limit = min(rollout.response_limit(per_turn), rules.max_len - len(opening.ids))
        while len(self._ids) < limit:
            text = yield from self._speak(opening.ids, min(per_turn, limit - len(self._ids)))
            exchange.messages.append({"role": "assistant", "content": text})
            replies, done = yield from self._step(exchange, text)
            if done:
                return
            if self._turn_count == rollout.max_turns:
                self._finish_reason = "max_turns"
                return
            ids = rules.codec.chat.between_turns(opening, exchange.messages, replies, self._ids[-1])
            if len(self._ids) + len(ids) >= limit:  # no room would be left to answer it
                self._finish_reason = "length"
                return
            exchange.messages += replies
            self._extend(ids, [0.0] * len(ids), written=False)

    def _speak(self, prompt_ids: np.ndarray, limit: int) -> Waits:
        rules, started = self._rules, time.perf_counter()
        completion: Completion = yield Request(
            f"{self.name}/{self._turn_count}",
            prompt_ids.tolist() + self._ids,
            replace(rules.sampling, max_new_tokens=limit),
            request_seed(
                rules.config.run.seed, self.group.group_id, self._repetition, self._turn_count
            ),
        )
        self._seconds += time.perf_counter() - started
        self._turn_count += 1
        self._finish_reason = completion.finish_reason
        self._extend(completion.token_ids, completion.logprobs, written=True)
        return rules.codec.response_text(completion.token_ids) if self._exchange else None

    def _step(self, exchange: Exchange, text: str) -> Waits:
        returned = yield from self._call(exchange, lambda: self._env.step(text))
        try:
            replies, done, info = returned
            info, done = dict(info or {}), bool(done)
            exchange.errors += int(info.pop("tool_errors", 0))
            exchange.timeouts += int(info.pop("tool_timeouts", 0))
        except (TypeError, ValueError, OverflowError):
            raise _Failure(
                f"returned {reprlib.repr(returned)} from step, not (messages, done, info)"
            ) from None
        if (reward := info.get("reward")) is not None:
            grade = reward if isinstance(reward, Grade) else read_verdict(info)
            self.verdict = with_threshold(grade, self._rules.config.reward.correct_threshold)
        return _messages(replies), done

    def _call(self, exchange: Exchange, call: Call) -> Waits:
        outcome: Outcome = yield call
        exchange.seconds += outcome.seconds
        if outcome.error:
            raise _Failure(outcome.error, outcome.timed_out)
        return outcome.value

    def _extend(self, ids: list[int], logprobs: list[float], written: bool) -> None:
        self._ids += ids
        self._logprobs += logprobs
        self._written += [written] * len(ids)
        self._turns += [self._turn_count - 1] * len(ids)

    def _fail(self, exchange: Exchange, failure: _Failure) -> None:
        exchange.errors += not failure.timed_out
        exchange.timeouts += failure.timed_out
        self._finish_reason = "timeout" if failure.timed_out else "error"
        self.verdict = Grade(error=f"the environment {failure}", timed_out=failure.timed_out)


def _tools_of(env: Any) -> list[Any]:
    """Schemas. A Python function is described from its signature and docstring."""
    from transformers.utils import get_json_schema

    tools = getattr(env, "tools", None) or []
    tools = tools() if callable(tools) else tools
    return [get_json_schema(tool) if callable(tool) else tool for tool in tools]


def _messages(given: Any) -> list[Message]:
    """An environment may give messages, one message, a user's text, or nothing."""
    if isinstance(given, str):
        given = {"role": "user", "content": given} if given else None
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in listed):
        raise _Failure(f"gave {reprlib.repr(given)}, not a list of {{role, content}} messages")
    return [
        {**m, "content": "" if m.get("content") is None else as_text(m["content"])} for m in listed
    ]
