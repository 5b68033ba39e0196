"""Turns messages into token ids. A conversation only grows: no sampled token is encoded again."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from glassloop.errors import UserError
from glassloop.rollout.chat_format import ASKED, MARK, QUESTION, SAID, TOOL, ChatFormat
from glassloop.rollout.thinking import TurnText
from glassloop.text import as_text
from glassloop.trajectory import Message, Opening

_TOOLS = (
    "You can call these tools:\n{}\nTo call one, write:\n"
    '<tool_call>{{"name": "the tool", "arguments": {{"argument": "value"}}}}</tool_call>'
)
_MARK_TOKENS = 40  # No mark that opens thinking takes more tokens, even at one to a byte.


class TemplateFailure(Exception):
    """The chat template cannot write these messages."""


class ChatTemplate:
    """A template that writes the date or the time gets `now`, however long the run takes."""

    def __init__(
        self,
        tokenizer: Any,
        args: dict[str, Any],
        stop_ids: tuple[int, ...],
        now: datetime | None = None,
    ) -> None:
        self._tokenizer, self._args = tokenizer, args
        self._now = now or datetime.now()
        self._encode = lru_cache(64)(self._encode_text)  # a group's episodes often share a text
        added = tokenizer.added_tokens_decoder
        special = [token.content for token in added.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

        # A multimodal model's template may skip any content that is not a list of parts.
        self._in_parts = False
        if QUESTION not in self._try([ASKED]):
            self._in_parts = True
            self._in_parts = QUESTION in self._try([ASKED])
        marks = {t.content: i for i, t in added.items() if t.special or MARK.fullmatch(t.content)}
        self.format = ChatFormat(self._try, marks, [t for t, i in marks.items() if i in stop_ids])
        self.stop_ids = tuple(sorted({*stop_ids, *(marks[mark] for mark in self.format.stops)}))

    def opening(
        self,
        messages: list[Message],
        tools: list[Any],
        plain: bool = False,
        args: Mapping[str, Any] | None = None,
        prefill: str = "",
    ) -> Opening:
        """`args` are a row's own arguments for the template, and `prefill` opens the turn."""
        templated, args = bool(self._tokenizer.chat_template) and not plain, dict(args or {})
        if tools and not (templated and self.format.describes_tools):
            messages, tools = _with_tools(messages, tools), []
        if templated:  # the template writes the BOS, if the model has one
            text = self._render(messages, tools, args)
            if opened := self.format.marks.opened_by(text):  # A prefill need not open it again.
                prefill = re.sub(rf"\A\s*{re.escape(opened)}\s*", "", prefill)
            return Opening(messages, tools, True, self._encode(text + prefill), args, prefill)
        ids = self._tokenizer.encode("\n\n".join(str(m["content"]) for m in messages) + prefill)
        bos = self._tokenizer.bos_token_id
        ids = ids[1:] if ids[:2] == [bos, bos] else ids  # the text began with a BOS already
        return Opening(messages, tools, False, np.array(ids, np.int32), args, prefill)

    def between_turns(
        self, opening: Opening, history: list[Message], replies: list[Message], last_id: int
    ) -> list[int]:
        """The ids that close the last turn of `history`, hold the replies, and open the next."""
        replies = [m | {"content": self.escape_special_tokens(m["content"])} for m in replies]
        if not opening.templated:
            return self._encode("\n\n".join(["", *(m["content"] for m in replies), ""])).tolist()
        # Templates may rewrite or refuse what the model wrote, so placeholders stand in for it,
        # and only the text after the last turn is taken.
        messages = list(opening.messages)
        for is_turn, run in groupby(history[:-1], key=lambda m: m["role"] == "assistant"):
            messages += [] if is_turn else self.format.turn(".", list(run))
        messages += self.format.turn(SAID, replies)
        _, found, text = self._render(messages, opening.tools, opening.args).partition(SAID)
        if not found:
            raise TemplateFailure("it leaves out the model's earlier turns")
        text = text.rpartition(SAID)[2]  # Each of several calls holds the placeholder.
        stop = self._decode([last_id]) if last_id in self.stop_ids else None
        role = replies[0]["role"] if replies else "user"
        return self._encode(self.format.after_turn(text, role, stop)).tolist()

    def turn_text(self, text: str, context: Sequence[int], prefill: str = "") -> TurnText:
        """Join to a turn's text the model's marks, and the start of the turn that `context` has."""
        tail = self._decode(context[-_MARK_TOKENS - len(prefill.encode()) :])
        marks = self.format.marks
        return TurnText.of(text, marks, marks.opened_by(tail.removesuffix(prefill)) + prefill)

    def whole_turn(self, text: str, templated: bool) -> list[int]:
        """Encode a text as if the model had written it, with the token that would have ended it."""
        ends = [self._tokenizer.eos_token_id, *self.stop_ids]
        if templated:
            turn = self._render([ASKED, {"role": "assistant", "content": SAID}], [], {})
            ends = self._encode(turn.partition(SAID)[2]).tolist() + ends
        ids = self._encode(text).tolist()
        if ids and ids[-1] in self.stop_ids:
            return ids
        return ids + [end for end in ends if end in self.stop_ids][:1]

    def escape_special_tokens(self, text: str) -> str:
        """Put a space inside each special token, so that a tool's output cannot end a turn."""
        return self._special.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    def require_readable_calls(self) -> None:
        """A template that offers no tools gets our own description of them, and our own syntax."""
        if self.format.unreadable_call and self.format.describes_tools:
            raise UserError(
                f"The model's chat template writes a tool call as {self.format.unreadable_call!r}, "
                "and glassloop cannot read that. Set rollout.env to an environment of your own "
                "that parses such calls: see docs/turns.md."
            )

    def _try(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        """Render a test conversation, with a tool on offer if the template allows that."""
        for tools in ([TOOL], []):
            try:
                return self._render(
                    messages, tools, {"add_generation_prompt": add_generation_prompt}
                )
            except TemplateFailure:
                continue
        return ""

    def _render(self, messages: list[Message], tools: list[Any], own: Mapping[str, Any]) -> str:
        args = {"add_generation_prompt": True, "strftime_now": self._now.strftime}
        args = {**args, **self._args, **own, "tokenize": False} | (
            {"tools": tools} if tools else {}
        )
        if self._in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self._tokenizer.apply_chat_template(messages, **args)
        except Exception as error:  # A template is a program, and can raise any error.
            raise TemplateFailure(error) from None

    def _encode_text(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(as_text(text), add_special_tokens=False), np.int32)

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _with_tools(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    """Describe the tools in the first message, for a template that does not describe them."""
    text = _TOOLS.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    first, *others = messages
    parts = [first["content"], text] if first["role"] == "system" else [text, first["content"]]
    return [first | {"content": "\n\n".join(parts)}, *others]
