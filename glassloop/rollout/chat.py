"""Turns messages into token ids. A conversation only grows: no sampled token is encoded again."""

import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from jinja2 import TemplateError

from glassloop.trajectory import Message, Opening

_MARK = "c3f1a9e07b5d4286"  # stands in for a message, to find what a template writes around it
_ASKED = [{"role": "user", "content": "?"}]
_TOOLS = (
    "You can call these tools:\n{}\nTo call one, write:\n"
    '<tool_call>{{"name": "the tool", "arguments": {{"argument": "value"}}}}</tool_call>'
)


class TemplateFailure(Exception):
    """The chat template cannot write these messages."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, args: dict[str, Any], stop_ids: tuple[int, ...]) -> None:
        self._tokenizer, self._args, self._stop_ids = tokenizer, args, stop_ids
        self._encode = lru_cache(64)(self._encode_text)  # a group's episodes often share a text
        special = (token for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._special = re.compile("|".join(re.escape(t.content) for t in special) or "(?!)")

    def opening(self, messages: list[Message], tools: list[Any], plain: bool = False) -> Opening:
        templated = bool(self._tokenizer.chat_template) and not plain
        if tools and not (templated and self._describes_tools):
            messages, tools = _with_tools(messages, tools), []
        if templated:  # the template writes the BOS, if the model has one
            return Opening(messages, tools, True, self._encode(self._render(messages, tools)))
        ids = self._tokenizer.encode("\n\n".join(str(message["content"]) for message in messages))
        bos = self._tokenizer.bos_token_id
        ids = ids[1:] if ids[:2] == [bos, bos] else ids  # the text began with a BOS already
        return Opening(messages, tools, False, np.array(ids, np.int32))

    def between_turns(
        self, opening: Opening, history: list[Message], replies: list[Message], last_id: int
    ) -> list[int]:
        """The ids that close the last turn of `history`, hold the replies, and open the next."""
        replies = [m | {"content": self.escape_special_tokens(m["content"])} for m in replies]
        if not opening.templated:
            return self._encode("\n\n".join(["", *(m["content"] for m in replies), ""])).tolist()
        # Templates may rewrite earlier turns, so only the text after this one is taken.
        marked = [*history[:-1], {"role": "assistant", "content": _MARK}, *replies]
        if not self._shows_tool_replies:
            runs = groupby(marked, key=lambda message: message["role"] == "assistant")
            marked = [message for _, run in runs for message in _as_user(list(run))]
        _, found, text = self._render(opening.messages + marked, opening.tools).partition(_MARK)
        if not found:
            raise TemplateFailure("it leaves out the model's earlier turns")
        ids = self._encode(text).tolist()
        if last_id in self._stop_ids and last_id in ids[:2]:  # the model closed its own turn
            return ids[ids.index(last_id) + 1 :]
        return ids

    def whole_turn(self, text: str, templated: bool) -> list[int]:
        """Encode a text as if the model had written it, with the token that would have ended it."""
        ends = [self._tokenizer.eos_token_id, *self._stop_ids]
        if templated:
            turn = self._render([*_ASKED, {"role": "assistant", "content": _MARK}], [])
            ends = self._encode(turn.partition(_MARK)[2]).tolist() + ends
        ids = self._encode(text).tolist()
        if ids and ids[-1] in self._stop_ids:
            return ids
        return ids + [end for end in ends if end in self._stop_ids][:1]

    def escape_special_tokens(self, text: str) -> str:
        """Put a space inside each special token, so that a tool's output cannot end a turn."""
        return self._special.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    @cached_property
    def _describes_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"name": _MARK, "description": "", "parameters": parameters}
        return self._shows_mark(_ASKED, [{"type": "function", "function": tool}])

    @cached_property
    def _shows_tool_replies(self) -> bool:
        reply = {"role": "tool", "name": "tool", "content": _MARK}
        return self._shows_mark([*_ASKED, {"role": "assistant", "content": "!"}, reply], [])

    def _shows_mark(self, messages: list[Message], tools: list[Any]) -> bool:
        try:
            return _MARK in self._render(messages, tools)
        except TemplateFailure:
            return False

    def _render(self, messages: list[Message], tools: list[Any]) -> str:
        args = {"add_generation_prompt": True} | self._args | {"tokenize": False}
        offered = {"tools": tools} if tools else {}
        try:
            return self._tokenizer.apply_chat_template(messages, **args | offered)
        except (TemplateError, TypeError, ValueError) as error:
            raise TemplateFailure(error) from None

    def _encode_text(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False), np.int32)


def _with_tools(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    """Describe the tools in the first message, for a template that does not describe them."""
    text = _TOOLS.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    first, *others = messages
    parts = [first["content"], text] if first["role"] == "system" else [text, first["content"]]
    return [first | {"content": "\n\n".join(parts)}, *others]


def _as_user(replies: list[Message]) -> list[Message]:
    """Join replies in one user message. Templates with no tool role often need alternating ones."""
    if all(reply["role"] != "tool" for reply in replies):
        return replies
    tagged = "<tool_response>\n{}\n</tool_response>"
    texts = [tagged.format(m["content"]) if m["role"] == "tool" else m["content"] for m in replies]
    return [{"role": "user", "content": "\n".join(texts)}]
