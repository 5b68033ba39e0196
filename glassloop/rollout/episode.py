"""One episode, written as a generator: it yields what it waits for, and is sent the result."""

import reprlib
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glassloop.configs.schema import Config
from glassloop.rollout.chat import TemplateFailure
from glassloop.rollout.engines.base import Request, Sampling
from glassloop.rollout.envs.calls import Call, Outcome
from glassloop.rollout.envs.loading import Environments
from glassloop.rollout.envs.returns import EnvFailure, read_messages, read_schemas, tools_of
from glassloop.rollout.rewards.grades import to_grade, with_threshold
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.rollout.turn import Turn
from glassloop.trajectory import Exchange, Grade, Group, Trajectory

Waits = Generator[Request | Call, Any, Any]


@dataclass
class EpisodeContext:
    """What the episodes of one rollout have in common."""

    config: Config
    chat: ChatTokenizer
    envs: Environments | None
    sampling: Sampling
    max_len: int  # of the engine's context
    policy_version: int  # it moves on under episodes that are carried over


class Episode:
    def __init__(self, rules: EpisodeContext, group: Group, repetition: int) -> None:
        self.name, self.group = f"{group.group_id}/{repetition}", group
        self.verdict: Grade | None = None  # the environment's, which stands in for the reward's
        self.seconds = 0.0  # that its requests have spent in the engine
        self._rules, self._repetition = rules, repetition
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._written: list[bool] = []
        self._turns: list[int] = []
        self._versions: list[int] = []
        self._turn_count, self._finish_reason = 0, "length"
        self._env: Any = None
        self._exchange: Exchange | None = None

    def play(self) -> Waits:
        envs = self._rules.envs
        if envs is None:
            yield from self._speak(self.group.prompt_ids, self._rules.sampling.max_new_tokens)
            return
        exchange = self._exchange = Exchange(self._rules.chat.opening(self.group.problem))
        try:
            self._env = yield from self._call(exchange, lambda: self._make(envs))
            yield from self._open(exchange)
            yield from self._converse(exchange)
        except TemplateFailure as error:
            self._fail(exchange, EnvFailure(f"gave messages that the template refuses: {error}"))
        except EnvFailure as failure:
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
            response=self._rules.chat.response_text(self._ids),
            response_ids=np.array(self._ids, np.int32),
            rollout_logprobs=np.array(self._logprobs, np.float32),
            loss_mask=np.array(self._written, bool),
            finish_reason=self._finish_reason,
            policy_version=np.array(self._versions, np.int32),
            num_turns=self._turn_count,
            seconds=self.seconds,
            exchange=self._exchange,
            grade=self.verdict or Grade(),
        )

    def _make(self, envs: Environments) -> Any:
        """Noted at once, so that it is closed even if a stop comes before the call's outcome."""
        self._env = envs.make(self.group.problem)
        return self._env

    def _open(self, exchange: Exchange) -> Waits:
        given = yield from self._call(exchange, lambda: self._env.reset())
        offered = yield from self._call(exchange, lambda: tools_of(self._env))
        tools = (yield from self._call(exchange, lambda: read_schemas(offered))) if offered else []
        own, messages = exchange.opening, read_messages(given)
        if not messages and not self.group.problem.prompt:
            raise EnvFailure("gave no first message, and the row has no prompt")
        if messages or tools:
            plain = not own.templated and not isinstance(given, list)
            exchange.opening = self._rules.chat.template.opening(
                messages or own.messages, tools, plain
            )

    def _converse(self, exchange: Exchange) -> Waits:
        rules, opening = self._rules, exchange.opening
        rollout, per_turn = rules.config.rollout, rules.sampling.max_new_tokens
        limit = min(rollout.response_limit(per_turn), rules.max_len - len(opening.ids))
        if limit < min(rollout.response_limit(per_turn), max(per_turn, 1)):
            raise EnvFailure(
                f"opens with {len(opening.ids)} tokens, which leaves no room for a turn in "
                f"{rules.max_len}: shorten that, or raise data.max_prompt_tokens"
            )
        while per_turn:  # a dry run asks for no tokens
            text = yield from self._speak(opening.ids, min(per_turn, limit - len(self._ids)))
            exchange.messages.append({"role": "assistant", "content": text})
            replies, done = yield from self._step(exchange, text)
            if done or self._finish_reason == "loop":
                return
            if self._turn_count == rollout.max_turns:
                exchange.out_of_turns = True
                if self._finish_reason == "stop":
                    self._finish_reason = "max_turns"
                return
            ids = rules.chat.template.between_turns(
                opening, exchange.messages, replies, self._ids[-1]
            )
            if len(self._ids) + len(ids) >= limit:  # no room would be left to answer it
                self._finish_reason = "length"
                return
            exchange.messages += replies
            self._extend(ids, [0.0] * len(ids), self._versions[-1:] * len(ids), written=False)

    def _speak(self, prompt_ids: np.ndarray, limit: int) -> Waits:
        rules = self._rules
        sampling = replace(rules.sampling, max_new_tokens=limit)
        turn = Turn(f"{self.name}/{self._turn_count}", prompt_ids.tolist() + self._ids, sampling)
        yield from turn.play(
            rules.config.run.seed, rules.config.rollout.loop_tokens, rules.chat.decode
        )
        self._turn_count += 1
        self._finish_reason = turn.finish_reason
        self._extend(turn.ids, turn.logprobs, turn.versions, written=True)
        return rules.chat.response_text(turn.ids) if self._exchange else None

    def _step(self, exchange: Exchange, text: str) -> Waits:
        returned = yield from self._call(exchange, lambda: self._env.step(text))
        try:
            replies, done, info = returned
            info, done = dict(info or {}), bool(done)
            exchange.errors += int(info.pop("tool_errors", 0))
            exchange.timeouts += int(info.pop("tool_timeouts", 0))
        except (TypeError, ValueError, OverflowError):
            raise EnvFailure(
                f"returned {reprlib.repr(returned)} from step, not (messages, done, info)"
            ) from None
        if (reward := info.get("reward")) is not None:
            grade = reward if isinstance(reward, Grade) else to_grade(info)
            self.verdict = with_threshold(grade, self._rules.config.reward.correct_threshold)
        return read_messages(replies), done

    def _call(self, exchange: Exchange, call: Call) -> Waits:
        outcome: Outcome = yield call
        exchange.seconds += outcome.seconds
        if outcome.error:
            raise EnvFailure(outcome.error, outcome.timed_out)
        return outcome.value

    def _extend(
        self, ids: list[int], logprobs: list[float], versions: list[int], written: bool
    ) -> None:
        self._ids += ids
        self._logprobs += logprobs
        self._versions += versions
        self._written += [written] * len(ids)
        self._turns += [self._turn_count - 1] * len(ids)

    def _fail(self, exchange: Exchange, failure: EnvFailure) -> None:
        exchange.errors += not failure.timed_out
        exchange.timeouts += failure.timed_out
        self._finish_reason = "timeout" if failure.timed_out else "error"
        self.verdict = Grade(error=f"the environment {failure}", timed_out=failure.timed_out)
