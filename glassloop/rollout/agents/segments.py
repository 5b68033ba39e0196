"""Finds the tokens that a request goes on from, so that no sampled token is encoded again."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from glassloop.rollout.chat import ChatTemplate, TemplateFailure
from glassloop.rollout.envs.tool_calls import decoded_arguments
from glassloop.rollout.thinking import TurnText, thinking_of, without_thinking
from glassloop.rollout.turn import TokenLog
from glassloop.trajectory import Message, Opening


@dataclass(eq=False)
class OpenSegment:
    opening: Opening
    opened_with: int  # the number of the agent's messages that its opening holds
    messages: list[Message] = field(default_factory=list)  # those after the opening
    tokens: TokenLog = field(default_factory=TokenLog)


class _TurnEnd(NamedTuple):
    """The point in a segment at which one of the model's turns ends."""

    segment: OpenSegment
    messages: int
    tokens: int

    @property
    def is_last(self) -> bool:
        return self.tokens == len(self.segment.tokens.ids)


class Place(NamedTuple):
    """Where a request's turn goes. If its segment is not new, some replies come first."""

    segment: OpenSegment
    replies: list[Message]
    reply_ids: list[int]
    digest: bytes  # of the request's conversation

    @property
    def context(self) -> int:
        """How many tokens the model reads before its turn."""
        return len(self.segment.opening.ids) + len(self.segment.tokens.ids) + len(self.reply_ids)


class Segments:
    """An episode's segments, in the order in which they began."""

    def __init__(self, template: ChatTemplate) -> None:
        self.begun: list[OpenSegment] = []
        self._template = template
        self._turn_ends: defaultdict[bytes, list[_TurnEnd]] = defaultdict(list)  # by digest

    def place(self, messages: list[Message], tools: list[Any], args: dict[str, Any]) -> Place:
        """This changes nothing, so the request can still be refused."""
        digests = list(
            accumulate(map(_meaning, messages), _digest, initial=_digest(b"", [tools, args]))
        )
        known = next((n for n in range(len(messages), 0, -1) if digests[n] in self._turn_ends), 0)
        if known:
            # Several turns may read the same. The newest that can be extended is taken.
            end = max(reversed(self._turn_ends[digests[known]]), key=lambda end: end.is_last)
            replies = messages[known:]
            roles = {reply["role"] for reply in replies}
            changes_top = "system" in roles and self._template.format.moves_late_system
            if (end.is_last or "assistant" not in roles) and not changes_top:
                with suppress(TemplateFailure):
                    return self._after(end, messages, replies, digests[-1])
        opening = self._template.opening(self._written(messages), tools, args=args)
        return Place(OpenSegment(opening, len(messages)), [], [], digests[-1])

    def enter(self, place: Place) -> None:
        if not place.segment.tokens.ids:
            self.begun.append(place.segment)
        place.segment.messages += place.replies
        place.segment.tokens.add_reply(place.reply_ids)

    def note_turn(self, place: Place, text: str, echoes: list[Message]) -> None:
        """`echoes` are the forms in which the agent may send this turn back."""
        segment = place.segment
        segment.messages.append({"role": "assistant", "content": text})
        end = _TurnEnd(segment, len(segment.messages), len(segment.tokens.ids))
        for echo in echoes:
            self._turn_ends[_digest(place.digest, _meaning(echo))].append(end)

    def _after(
        self, end: _TurnEnd, messages: list[Message], replies: list[Message], digest: bytes
    ) -> Place:
        segment, opening = end.segment, end.segment.opening
        history, so_far = segment.messages[: end.messages], segment.tokens.ids[: end.tokens]
        ids = self._template.between_turns(opening, history, replies, so_far[-1])
        if end.is_last:
            return Place(segment, replies, ids, digest)
        # The agent has gone back to an earlier turn, so the tokens up to there are a new prompt.
        branch = replace(
            opening,
            messages=opening.messages + self._written(messages[segment.opened_with :]),
            ids=np.concatenate([opening.ids, np.array(so_far + ids, np.int32)]),
        )
        return Place(OpenSegment(branch, len(messages)), [], [], digest)

    def _written(self, messages: list[Message]) -> list[Message]:
        """Only the model's own turns may hold special tokens."""
        escape = self._template.escape_special_tokens
        return self._template.format.history(
            [
                m if m["role"] == "assistant" else m | {"content": escape(m["content"])}
                for m in messages
            ]
        )


def _meaning(message: Message) -> list[Any]:
    """Frameworks may change the spaces around a turn's parts, and the layout of its calls' JSON."""
    if message["role"] != "assistant":
        return [message["role"], message["content"]]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [[function["name"], decoded_arguments(function["arguments"])] for function in functions]
    text = TurnText(message["content"] or "")
    return ["assistant", thinking_of(text), without_thinking(text).strip(), calls]


def _digest(before: bytes, more: Any) -> bytes:
    return blake2b(before + json.dumps(more, sort_keys=True).encode(), digest_size=16).digest()
