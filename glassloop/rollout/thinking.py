"""Tells a model's thinking from its answer, for the rewards, the tool calls and the hints."""

import re
from dataclasses import dataclass
from typing import Any

# The marks that open and close thinking. These are known even where there is no template to ask.
COMMON_BLOCKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
)


@dataclass(frozen=True)
class Marks:
    """How a model writes a turn. `chat_format.py` learns this from its chat template."""

    blocks: tuple[tuple[str, str], ...] = COMMON_BLOCKS
    answer_start: str = "<|channel|>final<|message|>"
    answer_end: str = ""  # what the model writes between its answer and its stop token
    calls: Any = None  # the template's own `tool_calls.Syntax`, if it has one

    def opened_by(self, prompt: str) -> str:
        """The mark that opens thinking, if the prompt ends with it."""
        return next((start for start, _ in self.blocks if prompt.rstrip().endswith(start)), "")


class TurnText(str):
    """The text that a model wrote in one turn, with what is needed to read it."""

    marks = Marks()
    lead = ""  # the start of the turn, if the prompt holds it: an opening mark or a prefill

    @classmethod
    def of(cls, text: str, marks: Marks, lead: str) -> "TurnText":
        turn = cls(text)
        turn.marks, turn.lead = marks, lead
        return turn


def outside_thinking(text: str) -> str:
    """The text outside its thinking blocks. It is empty if one of them is never closed."""
    turn = text if isinstance(text, TurnText) else TurnText(text)
    text = turn.lead + turn
    for start, end in turn.marks.blocks:
        if text.rfind(start) > text.rfind(end):
            return ""
        text = re.sub(f"(?s){re.escape(start)}.*?{re.escape(end)}", "\n", text)
        if "/" in end:  # A closing tag by itself ends thinking that an unseen prompt opened.
            text = text.rpartition(end)[2]
    return text


def thinking_of(turn: TurnText) -> str:
    """The text inside the turn's thinking blocks, whether or not the last one is closed."""
    text = turn.lead + turn
    for start, end in turn.marks.blocks:
        if start in text:
            return "\n".join(part.partition(end)[0].strip() for part in text.split(start)[1:])
        if "/" in end and end in text:
            return text.rpartition(end)[0].strip()
    return ""


def without_thinking(text: str) -> str:
    """A turn's answer: the text outside its thinking and its other marks, with Unix line ends."""
    marks, answer = getattr(text, "marks", TurnText.marks), outside_thinking(text)
    if marks.answer_start:
        answer = answer.rpartition(marks.answer_start)[2]
    return answer.removesuffix(marks.answer_end).replace("\r\n", "\n")
