"""Turns the text of a model's turn into the message that the agent gets."""

import json
from dataclasses import replace
from typing import Any

from glassloop.rollout.agents.api import ChatRequest
from glassloop.rollout.envs.tool_calls import CALL_ID, before_calls, parse_calls, typed_arguments
from glassloop.rollout.thinking import TurnText, outside_thinking, thinking_of, without_thinking
from glassloop.text import as_text
from glassloop.trajectory import Message


class TurnReader:
    """It reads the turns of one episode, and gives each tool call an id of its own."""

    def __init__(self, shows_thinking: bool) -> None:
        self.malformed = 0  # the turns whose tool calls could not be read
        self._shows_thinking = shows_thinking  # whether the chat template knows thinking
        self._call_ids: set[str] = set()

    def read(self, turn: TurnText, request: ChatRequest) -> tuple[Message, list[Message]]:
        """The message, and the forms in which an agent may send it back."""
        stops = [(turn.index(stop), stop) for stop in request.stop if stop in turn]
        end, stop = min(stops, default=(len(turn), ""))
        # Any other model writes marks of thinking only if it is told to, for the agent to read.
        thinks = self._shows_thinking or bool(turn.lead)
        marks = turn.marks if thinks else replace(turn.marks, blocks=())
        said = TurnText.of(turn[:end], marks, turn.lead)
        answer, thinking = without_thinking(said), thinking_of(said)
        message: Message = {"role": "assistant", "content": answer}
        if outside_thinking(said) != said:
            message["content"] = answer.lstrip()
        if thinking:
            message["reasoning_content"] = thinking
        if calls := self._calls(TurnText.of(said, turn.marks, turn.lead), request):
            content = before_calls(outside_thinking(said), marks.calls)
            message |= {"content": content or None, "tool_calls": calls}
        # It may come back with its stop text, or with its thinking in its content.
        starts, ends = {"", thinking and f"<think>{thinking}</think>"}, {"", stop}
        texts = (start + (message["content"] or "") + end for start in starts for end in ends)
        return message, [message | {"content": text} for text in texts]

    def _calls(self, turn: TurnText, request: ChatRequest) -> list[dict[str, Any]]:
        """If a call is malformed there are none, and the agent gets the whole turn as text."""
        if not request.tools or request.tool_choice == "none":
            return []
        calls = parse_calls(turn)[: 1 if request.parallel_tool_calls is False else None]
        schemas = {t["function"]["name"]: t["function"].get("parameters") for t in request.tools}
        try:
            arguments = [
                json.dumps(typed_arguments(call, schemas.get(call.name)), ensure_ascii=False)
                for call in calls
                if call.name and call.arguments is not None
            ]
        except (TypeError, ValueError, RecursionError):  # Not every Python literal is JSON.
            arguments = []
        if len(arguments) < len(calls):
            self.malformed += 1
            return []
        return [
            {"id": self._new_id(call.id), "type": "function"}
            | {"function": {"name": as_text(call.name), "arguments": as_text(text)}}
            for call, text in zip(calls, arguments, strict=True)
        ]

    def _new_id(self, own: Any) -> str:
        """No id is random, so that a resumed agent sends the same requests again."""
        usable = isinstance(own, str) and CALL_ID.fullmatch(own) and own not in self._call_ids
        self._call_ids.add(name := own if usable else f"call{len(self._call_ids):05}")
        return name
