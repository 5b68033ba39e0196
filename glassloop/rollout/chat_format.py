"""Learns how a model writes its turns, by rendering short conversations with its chat template.

Each part of such a conversation is a placeholder, so the text around it is the template's own.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import groupby, product, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from glassloop.rollout.envs.tool_calls import Syntax, decoded_arguments, parse_calls
from glassloop.rollout.thinking import COMMON_BLOCKS, Marks, TurnText, outside_thinking
from glassloop.trajectory import Message

QUESTION, THOUGHT, SAID, REPLY, NAME, KEY, OTHER_KEY = (f"x3f1a9e07b{c}" for c in "qtsrnko")
ASKED = {"role": "user", "content": QUESTION}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "."} for key in (KEY, OTHER_KEY)},
    "required": [KEY],
}
TOOL = {
    "type": "function",
    "function": {"name": NAME, "description": ".", "parameters": _PARAMETERS},
}
_TOOL_REPLY = {"role": "tool", "name": NAME, "content": REPLY}
_THINKING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
MARK = re.compile(r"<[^<>]*>?|\[/?[A-Z_]+\]")  # such as <think>, <|end|> or [TOOL_CALLS]

# It gets messages and whether to open the next turn, and gives "" if the template refuses them.
Render = Callable[[list[Message], bool], str]


class CallStyle(NamedTuple):
    """One of the ways in which templates expect a message with tool calls."""

    only_one: bool  # whether the template refuses several calls in a turn
    as_json: bool  # whether the arguments are JSON text instead of a mapping
    content: str | None

    def message(self, replies: list[Message], arguments: dict[str, Any]) -> Message:
        given = json.dumps(arguments) if self.as_json else arguments
        calls = [
            {"id": reply["tool_call_id"], "type": "function"}
            | {"function": {"name": reply.get("name", "tool"), "arguments": given}}
            for reply in _with_ids(replies)[: 1 if self.only_one else None]
            if reply["role"] == "tool"
        ]
        return {"role": "assistant", "content": self.content, "tool_calls": calls}


class Ending(NamedTuple):
    """What the template writes after a turn's last words."""

    own: str  # the part that the model writes itself, such as a call's closing tag
    mark: str  # the token after that, at which the model stops


class ChatFormat:
    """`tokens` are the tokenizer's marks, and `stops` those of them that already end a turn."""

    def __init__(self, render: Render, tokens: Collection[str], stops: Collection[str]) -> None:
        self._render, self._tokens = render, _any_of(tokens)
        self._prompt = render([ASKED], True)
        self.describes_tools = NAME in self._prompt
        self.unreadable_call = ""  # a call as the template writes it, if that cannot be parsed
        self._style, syntax = self._learn_calls()
        self.stops = {*stops}
        self._learn_stops()

        # A tool's reply follows a call, or else plain text, or else it becomes a user's message.
        self._has_tool_role = True
        if not self._ending("tool").mark:
            self._style = None
        self._has_tool_role = REPLY in render([ASKED, *self.turn(SAID, [_TOOL_REPLY])], True)
        self.ending = cache(self._ending)
        # A template may move a system message that follows a turn to the top, or leave it out.
        late = render([ASKED, _said(SAID), {"role": "system", "content": REPLY}, ASKED], True)
        self.moves_late_system = REPLY in late.partition(SAID)[0]
        self.drops_late_system = bool(late) and REPLY not in late

        own_blocks = tuple(self._learn_thinking())
        self.shows_thinking = bool(own_blocks)
        self.marks = Marks((*own_blocks, *COMMON_BLOCKS), calls=syntax)
        before, _, after = self._written(_said(SAID)).partition(SAID)
        start = outside_thinking(TurnText.of(before, self.marks, "")).strip()
        end = _any_of(self.stops).split(after)[0] if self._closes_turns else ""
        self.marks = replace(
            self.marks, answer_start=start or Marks.answer_start, answer_end=end.strip()
        )

    def turn(self, text: str, replies: list[Message]) -> list[Message]:
        """A turn and its replies as the template expects them. The turn's last words are `text`."""
        own = list(takewhile(lambda reply: reply["role"] != "assistant", replies))
        later = self.history(replies[len(own) :])  # turns that the model did not write
        if all(reply["role"] != "tool" for reply in own):
            return [_said(text), *own, *later]
        if not self._has_tool_role:
            return [_said(text), _as_user(own), *later]
        said = self._style.message(own, {KEY: text}) if self._style else _said(text)
        return [said, *_with_ids(own), *later]

    def history(self, messages: list[Message]) -> list[Message]:
        """Messages in OpenAI's form, with their calls and replies as the template expects them."""
        written: list[Message] = []
        for is_tool, run in groupby(messages, key=lambda message: message["role"] == "tool"):
            if is_tool and not self._has_tool_role:
                written.append(_as_user(list(run)))
            else:
                written += [self._with_calls(m) if m.get("tool_calls") else m for m in run]
        return written

    def _with_calls(self, message: Message) -> Message:
        calls = deepcopy(message["tool_calls"])
        functions = [call.get("function", call) for call in calls]  # An environment's may be flat.
        for function in functions:
            function["arguments"] = decoded_arguments(function.get("arguments"))
        if not (style := self._style):
            texts = [json.dumps(function, ensure_ascii=False) for function in functions]
            parts = [message["content"], *(f"<tool_call>{text}</tool_call>" for text in texts)]
            return _said("\n".join(filter(None, parts)))
        for function in functions if style.as_json else ():
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return message | {"content": message["content"] or style.content, "tool_calls": calls}

    def after_turn(self, text: str, role: str, stop: str | None) -> str:
        """Cut what the model has written itself from `text`, which follows its last words.

        `role` is that of the first reply, and `stop` is the token that ended the turn, if any did.
        """
        own, mark = self.ending(role)
        if not text.startswith(own + mark):
            return text
        if stop is None:  # The turn was cut off. Text is closed, but a call cannot be completed.
            return text.removeprefix(own) if role == "tool" and self._style else text
        # Where a template has no end-of-turn token, the mark opens the next message and must stay.
        return text.removeprefix(own + mark if stop == mark or self._closes_turns else own)

    def _written(self, message: Message) -> str:
        """The template's text for one turn, from where the generation prompt leaves off."""
        whole = self._render([ASKED, message], False)
        shared = commonprefix([self._prompt, whole])  # noqa: RUF071
        return whole.removeprefix(re.sub(r"(<[^<>\s]*|\[[A-Z_/]*)\Z", "", shared))

    def _closing(self, turn: list[Message]) -> str:
        """The text between the turn's last words and the words of a reply, if there is one."""
        _, found, after = self._render([ASKED, *turn], False).rpartition(SAID)
        return after.partition(REPLY)[0] if found and (REPLY in after or len(turn) == 1) else ""

    def _ending(self, role: str) -> Ending:
        closing = self._closing(self.turn(SAID, [_TOOL_REPLY | {"role": role}]))
        found = _any_of(self.stops).search(closing)
        # An earlier turn may end on another token than the last turn does.
        if not found and self._closes_turns and not (role == "tool" and self._style):
            found = self._tokens.match(closing)
        return Ending(closing[: found.start()], found[0]) if found else Ending("", "")

    def _call(self, count: int = 1) -> Message:
        style = self._style
        return style.message([_TOOL_REPLY] * count, {KEY: SAID}) if style else _said(SAID)

    def _learn_calls(self) -> tuple[CallStyle | None, Syntax | None]:
        """Find the syntax of a rendered call, and accept it if it parses that call back."""
        arguments, shown = {KEY: SAID, OTHER_KEY: "7"}, None
        for style in map(CallStyle._make, product([False, True], [False, True], ["", None])):
            replies = _with_ids([_TOOL_REPLY] * 2)
            text = self._written(style.message(replies[:1], arguments))
            if SAID not in text or not self._written(style.message(replies, arguments)):
                continue
            marks = Marks(calls=(syntax := _syntax(text)))
            calls = parse_calls(TurnText.of(text, marks, ""))
            in_answer = parse_calls(TurnText.of(self._written(_said(SAID)), marks, ""))
            if [call[:2] for call in calls] == [(NAME, arguments)] and not in_answer:
                self.unreadable_call = ""
                return style, syntax
            self.unreadable_call = self.unreadable_call or _legible(text)
            shown = shown or style
        return shown, None

    def _learn_stops(self) -> None:
        """If no stop token follows a turn, add the first token there that is not used in turns."""
        turns = (self._written(said | _THINKING) for said in (_said(SAID), self._call(2)))
        inner = {
            token for text in turns for token in self._tokens.findall(text.rpartition(SAID)[0])
        }
        last, earlier = [_said(SAID)], [_said(SAID), {"role": "user", "content": REPLY}]
        call = [self._call(), *_with_ids([_TOOL_REPLY])]
        for turn in [last, earlier, call] if self.describes_tools else [last, earlier]:
            tokens = self._tokens.findall(self._closing(turn))
            if self.stops.isdisjoint(tokens):
                self.stops.update([token for token in tokens if token not in inner][:1])
        self._closes_turns = bool(_any_of(self.stops).search(self._closing(last)))

    def _learn_thinking(self) -> Iterator[tuple[str, str]]:
        """Some templates show thinking only in a turn that calls a tool."""
        for said in (_said(SAID), self._call()):
            before, found, after = self._written(said | _THINKING).partition(THOUGHT)
            if found and (after := after.partition(SAID)[0].strip()):
                whole = self._render([ASKED, said | _THINKING], False).partition(THOUGHT)[0]
                start = before.strip() or _from_last_mark(whole).strip()  # The prompt may hold it.
                if start:
                    yield start, end[0] if (end := MARK.match(after)) else after
                    return


def _syntax(call: str) -> Syntax | None:
    """Read the marks off a call that has the two placeholder arguments, in either order."""
    head, *parts = re.split(f"{KEY}|{OTHER_KEY}", call)
    before, _, after = head.rpartition(NAME)
    opener = _from_last_mark(before)
    if not (mark := MARK.match(opener)) or len(parts) != 2:
        return None
    opener = mark[0] + re.split(r"[\[{\n]", opener[mark.end() :])[0]
    between, _, closing = next(part for part in parts if SAID in part).partition(SAID)
    if after.endswith("{"):
        return Syntax(opener.strip(), quote=between.lstrip(": "))
    if ">" in between and (end := MARK.search(closing)):
        return Syntax(opener.strip(), _from_last_mark(after), between.count(">"), end[0])
    return Syntax(opener.strip())


def _from_last_mark(text: str) -> str:
    return text[max((mark.start() for mark in MARK.finditer(text)), default=len(text)) :]


def _legible(text: str) -> str:
    for placeholder, word in {NAME: "tool", KEY: "a", OTHER_KEY: "b", SAID: "text"}.items():
        text = text.replace(placeholder, word)
    return text


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _said(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _with_ids(replies: list[Message]) -> list[Message]:
    """Give each tool's reply an id. Mistral's templates need one of nine letters and digits."""
    return [
        {"tool_call_id": f"call{number:05}"} | reply if reply["role"] == "tool" else reply
        for number, reply in enumerate(replies)
    ]


def _as_user(replies: list[Message]) -> Message:
    """Join replies in one user message. Templates with no tool role often need alternating ones."""
    tagged = "<tool_response>\n{}\n</tool_response>"
    texts = [tagged.format(m["content"]) if m["role"] == "tool" else m["content"] for m in replies]
    return {"role": "user", "content": "\n".join(texts)}
