"""An episode whose turns an agent asks for. Its requests are answered one after another."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from glassloop.rollout.agents.api import Answer, ApiError, ChatRequest
from glassloop.rollout.agents.run import AgentRun, Asked, Returned
from glassloop.rollout.agents.segments import Place, Segments
from glassloop.rollout.agents.turns import TurnReader
from glassloop.rollout.chat import TemplateFailure
from glassloop.rollout.envs.loops import ping_loops
from glassloop.rollout.envs.returns import EnvFailure
from glassloop.rollout.episode import Episode, EpisodeContext, Steps
from glassloop.rollout.prompts import BYTES_PER_TOKEN
from glassloop.rollout.rewards.grades import to_grade, with_threshold
from glassloop.trajectory import Exchange, Grade, Group, Segment, Trajectory

MAX_REFUSALS = 16  # An agent that asks on and on after a limit is stopped after so many refusals.


class _Limit(ApiError):
    """A request finds no room. The agent may still return a score, or ask with a shorter prompt."""

    def __init__(
        self, finish_reason: str, text: str, code: str = "context_length_exceeded"
    ) -> None:
        super().__init__(text, code)
        self.finish_reason = finish_reason


class AgentEpisode(Episode):
    _partner = "the agent"
    _exchange: Exchange

    def __init__(self, context: EpisodeContext, group: Group, repetition: int) -> None:
        super().__init__(context, group, repetition)
        assert context.envs
        self._envs, template = context.envs, context.chat.template
        self._exchange = Exchange(context.chat.opening(group.problem))
        self._segments = Segments(template)
        self._reader = TurnReader(template.format.shows_thinking)
        self._limit: _Limit | None = None  # the refusal of the latest request, if it hit a limit

    def play(self) -> Steps:
        self._env = run = self._envs.make(self.group.problem)
        try:
            returned = yield from self._serve(run)
            if returned:
                self._conclude(returned)
        except EnvFailure as failure:
            self._fail(self._exchange, failure)
            if failure.timed_out:  # The agent may be blocking the loop that others will need.
                ping_loops()

    def trajectory(self) -> Trajectory:
        exchange = self._exchange
        for segment in self._segments.begun:
            start = len(self._tokens.ids)
            text = self._context.chat.response_text(segment.tokens.ids)
            self._tokens.extend(segment.tokens)
            span = slice(start, len(self._tokens.ids))
            exchange.segments.append(Segment(segment.opening, segment.messages, text, span))
        exchange.errors += self._reader.malformed
        self._text = "\n\n".join(segment.response for segment in exchange.segments)
        return super().trajectory()

    def _serve(self, run: AgentRun) -> Steps:
        """Answer requests until the agent ends. A dry run stops at the first, and returns None."""
        refusals = 0
        while refusals < MAX_REFUSALS:
            event: Asked | Returned = yield from self._call(self._exchange, run.next_event())
            if isinstance(event, Returned):
                return event
            try:
                if not self._context.sampling.max_new_tokens:
                    self._exchange.opening = self._place(event).segment.opening
                    return None
                event.answer.set_result((yield from self._answer(event)))
                self._limit, refusals = None, 0
            except ApiError as refusal:
                self._limit = refusal if isinstance(refusal, _Limit) else None
                refusals += 1
                event.answer.set_exception(refusal)
        return Returned(error=f"went on asking after {MAX_REFUSALS} refusals in a row")

    def _answer(self, asked: Asked) -> Steps:
        """If the tokens run out between its choices, a request gets those that it has by then."""
        request, config = asked.request, self._context.config
        self._warn_of_ignored(request)
        if self._turn_count + (request.n or 1) > config.rollout.max_turns:
            text = f"This request would pass rollout.max_turns={config.rollout.max_turns}."
            raise _Limit("max_turns", text, "max_turns")
        answer = Answer(config.model.name, [], 0, 0)
        yield from self._add_choice(asked, answer)
        with suppress(_Limit):
            for _ in range(1, request.n or 1):
                yield from self._add_choice(asked, answer)
        return answer

    def _add_choice(self, asked: Asked, answer: Answer) -> Steps:
        request, sampling, place = asked.request, self._context.sampling, self._place(asked)
        room, tokens = self._room(place), place.segment.tokens
        sampling = replace(
            sampling,
            max_new_tokens=min(room, request.max_completion_tokens or request.max_tokens or room),
            stop=tuple(dict.fromkeys([*sampling.stop, *request.stop])),
        )
        answer.prompt_tokens = place.context
        self._segments.enter(place)
        self._exchange.opening, start = self._segments.begun[0].opening, len(tokens.ids)
        text = yield from self._extend(place.segment.opening.ids, tokens, sampling)
        message, echoes = self._reader.read(text, request)
        self._segments.note_turn(place, text, echoes)
        if not self._env.has_ended:  # A turn that comes too late for the agent is not its last.
            self._exchange.messages += [*place.replies, place.segment.messages[-1]]

        reason = "tool_calls" if "tool_calls" in message else "stop"
        scored = zip(tokens.ids[start:], tokens.logprobs[start:], strict=True)
        logprobs = [self._logprob(*pair) for pair in scored if request.logprobs]
        answer.completion_tokens += len(tokens.ids) - start
        answer.choices.append(
            {
                "message": message,
                "finish_reason": reason if self._finish_reason == "stop" else "length",
                "logprobs": {"content": logprobs} if logprobs else None,
            }
        )

    def _place(self, asked: Asked) -> Place:
        """Where the turn goes in the episode's tokens, unless a limit has been reached."""
        request = asked.request
        if self._finish_reason == "loop":
            raise _Limit("loop", "The model's last turn was a loop, which ends an episode.", "loop")
        if asked.size > BYTES_PER_TOKEN * self._context.max_len:  # It is not worth tokenising.
            raise self._too_long(f"{asked.size:,} bytes")
        args = self.group.problem.template_args | (request.chat_template_kwargs or {})
        try:
            return self._segments.place(request.conversation(), request.tools or [], args)
        except TemplateFailure as error:
            text = f"The model's chat template refuses these messages: {error}"
            raise ApiError(text, param="messages") from None

    def _room(self, place: Place) -> int:
        """The most tokens that the turn may have."""
        per_turn = self._context.sampling.max_new_tokens
        limit = self._context.config.rollout.response_limit(per_turn)
        used = len(place.reply_ids) + sum(len(s.tokens.ids) for s in self._segments.begun)
        if not place.context:
            raise ApiError("These messages make an empty prompt.", param="messages")
        if place.context >= self._context.max_len:
            raise self._too_long(f"{place.context:,} tokens")
        if used >= limit:
            raise _Limit("length", f"The episode has used its rollout.max_episode_tokens={limit}.")
        return min(per_turn, limit - used, self._context.max_len - place.context)

    def _too_long(self, size: str) -> _Limit:
        return _Limit(
            "length",
            f"This model's maximum context length is {self._context.max_len} tokens, and the "
            f"messages have {size}. Shorten them, or raise data.max_prompt_tokens.",
        )

    def _conclude(self, returned: Returned) -> None:
        """An agent that a limit has stopped has not failed, if the model has had a turn."""
        limit = self._limit if self._turn_count else None
        if returned.error and not limit:
            raise EnvFailure(returned.error)
        if limit and returned.error and str(limit) not in returned.error:
            self._exchange.errors += 1
            self._envs.warn_once(
                f"After a request was refused for a limit, the agent {returned.error}. That is "
                "taken as a return of None, and counted as a tool error.",
                topic="raised after a limit",
            )
        if limit:
            self._exchange.out_of_turns = limit.finish_reason == "max_turns"
            if self._finish_reason == "stop":
                self._finish_reason = limit.finish_reason
        if returned.value is not None:
            grade = (
                returned.value if isinstance(returned.value, Grade) else to_grade(returned.value)
            )
            if grade.error:
                grade = replace(grade, error=f"the agent {grade.error}")
            self.env_grade = with_threshold(grade, self._context.config.reward.correct_threshold)
        if not self._turn_count:
            self._finish_reason = "stop"
            self._envs.warn_once(
                "The agent returned with no answer from its endpoint, so that episode trains "
                "nothing. Give its client endpoint.base_url and endpoint.api_key."
            )
        self._warn_if_unscored(
            "The agent gave no score for an episode, and reward.name is not set, so it scores 0. "
            "Return a score, also after a request is refused: see docs/agents.md."
        )

    def _warn_of_ignored(self, request: ChatRequest) -> None:
        context, form = self._context, self._context.chat.template.format
        asked = request.overruled(context.sampling, context.config.model.name)
        if new := [name for name in asked if name not in self._envs.warned]:
            self._envs.warned.update(new)
            self._envs.warn_once(
                f"The agent asks for {', '.join(f'{n:.40}={asked[n]:.60}' for n in new):.400}, "
                "which has no effect. The model and its sampling are the run's, so that the "
                "log-probs stay right: see docs/agents.md."
            )
        if form.drops_late_system and request.has_late_system:
            self._envs.warn_once(
                "The agent sends a system message after other messages, and the model's chat "
                "template leaves that out. Send it as a user's message."
            )
        if request.tools and form.unreadable_call and form.describes_tools:
            self._envs.warn_once(
                f"The model's chat template writes a tool call as {form.unreadable_call!r}, and "
                "glassloop cannot read that. The agent gets such calls as text."
            )

    def _logprob(self, token: int, logprob: float) -> dict[str, Any]:
        text = self._context.chat.decode([token])
        return {"token": text, "logprob": logprob, "bytes": None, "top_logprobs": []}
