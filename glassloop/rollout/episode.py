"""One episode, as a generator. It yields engine requests and environment calls to the sampler."""

import reprlib
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glassloop.configs.schema import Config
from glassloop.rollout.chat import TemplateFailure
from glassloop.rollout.engines.base import Request, Sampling
from glassloop.rollout.envs.calls import CallResult, EnvCall
from glassloop.rollout.envs.loading import Environments, is_users_own
from glassloop.rollout.envs.returns import (
    EnvFailure,
    joined_tools,
    read_messages,
    read_schemas,
    tools_of,
)
from glassloop.rollout.envs.tools import ToolEnv
from glassloop.rollout.rewards.grades import to_grade, with_threshold
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.rollout.turn import TokenLog, Turn
from glassloop.trajectory import Exchange, Grade, Group, Trajectory

Steps = Generator[Request | EnvCall | Future[Any], Any, Any]


@dataclass
class EpisodeContext:
    """What the episodes of one rollout have in common."""

    config: Config
    chat: ChatTokenizer
    envs: Environments | None
    sampling: Sampling
    max_len: int  # the engine's context, in tokens
    policy_version: int  # training steps completed at the last weight sync; may rise mid-episode


class Episode:
    _partner = "the environment"  # as messages name it

    def __init__(self, context: EpisodeContext, group: Group, repetition: int) -> None:
        self.name, self.group = f"{group.group_id}/{repetition}", group
        self.env_grade: Grade | None = None  # if the environment gives one, no reward is called
        self.seconds = 0.0  # the time that its requests have spent in the engine
        self._context, self._repetition = context, repetition
        self._tokens = TokenLog()
        self._turn_count, self._finish_reason = 0, "length"
        self._text: str | None = None  # the response, where that is not all tokens decoded
        self._env: Any = None
        self._is_done = False  # whether the environment ended the episode, and no limit did
        self._exchange: Exchange | None = None

    def play(self) -> Steps:
        context, envs = self._context, self._context.envs
        if envs is None:
            limit, prefill = context.sampling.max_new_tokens, self.group.problem.prefill
            self._text = yield from self._sample_turn(self.group.prompt_ids, limit, prefill)
            return
        exchange = self._exchange = Exchange(context.chat.opening(self.group.problem))
        try:
            yield from self._call(exchange, lambda: self._make(envs))
            yield from self._open(exchange)
            yield from self._converse(exchange)
            if self._turn_count and not self._is_done:
                yield from self._at_limit(exchange)
        except TemplateFailure as error:
            self._fail(exchange, EnvFailure(f"gave messages that the template refuses: {error}"))
        except EnvFailure as failure:
            self._fail(exchange, failure)
        if self._finish_reason != "timeout":
            closed: CallResult = yield self.close
            exchange.errors += closed.error is not None and not closed.timed_out
            exchange.timeouts += closed.timed_out

    def close(self) -> Any:
        env, self._env = self._env, None
        return env.close() if hasattr(env, "close") else None

    def trajectory(self) -> Trajectory:
        tokens, chat = self._tokens, self._context.chat
        if self._exchange:
            self._exchange.turns = np.array(tokens.turns, np.int32)
        return Trajectory(
            repetition_id=self._repetition,
            response=chat.response_text(tokens.ids) if self._text is None else self._text,
            response_ids=np.array(tokens.ids, np.int32),
            rollout_logprobs=np.array(tokens.logprobs, np.float32),
            loss_mask=np.array(tokens.loss_mask, bool),
            finish_reason=self._finish_reason,
            policy_version=np.array(tokens.versions, np.int32),
            num_turns=self._turn_count,
            seconds=self.seconds,
            exchange=self._exchange,
            grade=self.env_grade or Grade(),
        )

    def _make(self, envs: Environments) -> None:
        """The call itself stores the environment, so that it is closed even after an interrupt."""
        self._env = envs.make(self.group.problem)

    def _open(self, exchange: Exchange) -> Steps:
        given = yield from self._call(exchange, lambda: self._env.reset())
        offered = yield from self._call(exchange, lambda: tools_of(self._env))
        tools = (yield from self._call(exchange, lambda: read_schemas(offered))) if offered else []
        problem, template, messages = (
            self.group.problem,
            self._context.chat.template,
            read_messages(given),
        )
        if isinstance(self._env, ToolEnv):
            template.require_readable_calls()
        if not messages and not problem.prompt:
            raise EnvFailure("gave no first message, and the row has no prompt")
        if messages or tools:
            plain = not exchange.opening.templated and not isinstance(given, list)
            tools, prefill = joined_tools(tools, problem.tools), "" if messages else problem.prefill
            exchange.opening = template.opening(
                messages or problem.messages, tools, plain, problem.template_args, prefill
            )

    def _converse(self, exchange: Exchange) -> Steps:
        context, opening, template = self._context, exchange.opening, self._context.chat.template
        rollout, per_turn = context.config.rollout, context.sampling.max_new_tokens
        limit = min(rollout.response_limit(per_turn), context.max_len - len(opening.ids))
        if limit < min(rollout.response_limit(per_turn), max(per_turn, 1)):
            raise EnvFailure(
                f"opens with {len(opening.ids)} tokens, which leaves no room for a turn in "
                f"a context of {context.max_len}: shorten them, or raise data.max_prompt_tokens"
            )
        so_far = self._tokens.ids
        while per_turn:  # a dry run asks for no tokens
            room, prefill = limit - len(so_far), "" if so_far else opening.prefill
            text = yield from self._sample_turn(opening.ids, min(per_turn, room), prefill)
            exchange.messages.append({"role": "assistant", "content": text})
            replies, self._is_done = yield from self._step(exchange, text)
            if self._is_done or self._finish_reason == "loop":
                return
            if self._turn_count == rollout.max_turns:
                exchange.out_of_turns = True
                if self._finish_reason == "stop":
                    self._finish_reason = "max_turns"
                return
            ids = template.between_turns(opening, exchange.messages, replies, so_far[-1])
            if len(so_far) + len(ids) >= limit:  # no room would be left to answer it
                self._finish_reason = "length"
                return
            exchange.messages += replies
            self._tokens.add_reply(ids)

    def _sample_turn(self, prompt_ids: np.ndarray, limit: int, prefill: str) -> Steps:
        sampling = replace(self._context.sampling, max_new_tokens=limit)
        return (yield from self._extend(prompt_ids, self._tokens, sampling, prefill))

    def _extend(
        self, prompt_ids: np.ndarray, tokens: TokenLog, sampling: Sampling, prefill: str = ""
    ) -> Steps:
        """Sample the turn that follows these tokens, add it to them, and return its text."""
        config, chat = self._context.config, self._context.chat
        turn = Turn(f"{self.name}/{self._turn_count}", prompt_ids.tolist() + tokens.ids, sampling)
        yield from turn.play(config.run.seed, config.rollout.loop_tokens, chat.decode)
        tokens.add_turn(turn, self._turn_count)
        self._turn_count += 1
        self._finish_reason = turn.finish_reason
        return chat.template.turn_text(chat.response_text(turn.ids), turn.context, prefill)

    def _step(self, exchange: Exchange, text: str) -> Steps:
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
        self._note_reward(info)
        return read_messages(replies), done

    def _at_limit(self, exchange: Exchange) -> Steps:
        if hasattr(self._env, "on_limit"):
            returned = yield from self._call(exchange, lambda: self._env.on_limit())
            if isinstance(returned, Mapping) and "reward" not in returned:
                raise EnvFailure("returned a dict without the key 'reward' from on_limit")
            self._note_reward(returned if isinstance(returned, Mapping) else {"reward": returned})
        else:
            self._warn_if_unscored(
                "A limit on turns or tokens ended an episode before the environment had given a "
                "reward, so it scores 0. To score such episodes, define on_limit(): see "
                "docs/turns.md."
            )

    def _warn_if_unscored(self, text: str) -> None:
        config, envs = self._context.config, self._context.envs
        is_lost = self.env_grade is None and not config.has_reward and is_users_own(config.rollout)
        if envs and is_lost and config.objective.policy_weight:
            envs.warn_once(text)

    def _note_reward(self, info: Mapping[str, Any]) -> None:
        if (reward := info.get("reward")) is not None:
            grade = reward if isinstance(reward, Grade) else to_grade(info)
            self.env_grade = with_threshold(grade, self._context.config.reward.correct_threshold)

    def _call(self, exchange: Exchange, call: EnvCall | Future[Any]) -> Steps:
        result: CallResult = yield call
        exchange.seconds += result.seconds
        if result.error:
            raise EnvFailure(result.error, result.timed_out)
        return result.value

    def _fail(self, exchange: Exchange, failure: EnvFailure) -> None:
        exchange.errors += not failure.timed_out
        exchange.timeouts += failure.timed_out
        self._finish_reason = "timeout" if failure.timed_out else "error"
        self.env_grade = Grade(error=f"{self._partner} {failure}", timed_out=failure.timed_out)
