"""Finds where a text states its final answer. Several answers side by side are all returned."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from glassloop.rollout.data.columns import from_cell
from glassloop.rollout.rewards import hedges

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{|\s+([^\s$]+))")
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)", re.I | re.S)
# `####` and `A:` mark an answer on the last line, or before a bare number. Others are headings.
_END_MARK = r"(?:####(?!#)\s*|^(?-i:A):)(?P<text>[ *$-]*[\d,./]*\d[ *.]*$|.*(?=\s*\Z))"
# Phrases such as "The answer is ...". A lookahead captures the answer, so a line may hold several.
_PHRASE = (
    r"(?<!this )(?<!that )(?<!your )(?<!find the )(?<!get the )(?<!is the correct )"
    r'(?:\banswer(?: to [^\n.:]{1,40}?)?|\b(?:correct|best|right) (?:option|choice))[*_" ]*'
    r"(?:(?:is|would be|should be|must be|will be)\b[*_ ]*:?|[:=：]|-(?= \S+$)"
    r"|(?<=final answer)\**$)"
    r"(?![*_ ]*(?:correct|right|wrong|incorrect|not|consistent|reasonable|as follows)\b)[*_]*\s*"
    # The answer is a whole displayed formula, a whole list of options, or the rest of the line.
    r"(?=(?P<text>\\\[[\s\S]*?\\\]|\$\$[\s\S]*?\$\$|(?:^\W*[A-J][).:].*\n*){2,}|.*))"
)
# What may stand between two answers that are given together, as in `x = [1] or maybe x = [2]`.
_CONNECTOR = re.compile(
    r"(?:[^\w=]|\b[a-z](?:_\d)? ?=|\b(?:and|or|maybe|perhaps|possibly|also|else|text|q?quad"
    r"|it's|it|is|could|might|be|the|final|alternatively|more likely)\b)*",
    re.I,
)
_BARE = re.compile(r"[*$(]*(-?[\d,./]*\d|[A-J])[*$)]*(?:\.|$)(?!\d)")
# The number or letter that an answer opens with.
_OPENING = re.compile(r"(?:\\\(|[*$(])*(?:-?[\d,./]*\d|-?\\[dt]?frac\{\d+\}\{\d+\}|[A-J]\b)")
_WRAPPER = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox)\s*\{([^{}]*)\}")


class Span(NamedTuple):
    start: int
    end: int
    text: str


class Stated(NamedTuple):
    answers: list[str]
    boxed: bool = False  # a box holds the answer alone; other marks may hold a sentence


def gold_entries(answer: Any) -> list[Any]:
    """The entries of a gold answer that is a list, also as JSON text; or else the answer alone."""
    value = from_cell(answer)
    if isinstance(value, dict) and "target" in value:  # verl's layout for question answering
        return gold_entries(value["target"])
    if not isinstance(value, list | tuple):
        return [answer]
    # As text, `[1, 2]` is an interval or a vector. Only quoted entries make it a list.
    is_list = not isinstance(answer, str) or (value and all(isinstance(x, str) for x in value))
    return list(value) if is_list else [answer]


def gold_text(answer: Any) -> str:
    """A gold answer as text; empty unless it is text or a finite number."""
    if isinstance(answer, str):
        return answer
    finite = isinstance(answer, int | float | Decimal) and Decimal(answer).is_finite()
    return str(answer) if finite else ""


def stated_answers(text: str, letters: bool = False) -> Stated | None:
    """The last marked answer; None if there is no mark. With `letters`, `A:` is an option.

    An answer that the text goes on to deny gives its correction, or an empty list.
    """
    # A stop text may have cut the closing tag off, so an open tag counts if none is closed.
    closed = re.match(r"(?is).*</answer>", text)
    if tags := [Span(*m.span(), m[1]) for m in _TAG.finditer(closed[0] if closed else text)]:
        content = "\n".join(dict.fromkeys(_last_answers(text, tags)))
        stated = stated_answers(content, letters) or Stated([content.strip()])
        return _in_context(text, tags[-1], stated, letters)
    boxes = _standing(text, list(_boxes(text)))
    lines = [
        Span(m.start(), m.start("text") + len(first_sentence(m["text"])), m["text"].strip())
        for pattern in (_END_MARK, _PHRASE)
        for m in re.finditer(pattern, text, re.I | re.M)
        if re.search(r"\w", m["text"]) and not (m[0][:2] == "A:" if letters else _is_heading(m))
    ]
    lines.sort()
    # Once a value is marked, a mark that only speaks of an answer does not replace it.
    given = min([*boxes, *(line for line in lines if _OPENING.match(line.text))], default=None)
    lines = [x for x in lines if not (given and x > given and hedges.is_aside(text, *x[:2]))]
    # Remarks often follow a box, so a later mark replaces it only with a bare number or letter.
    if boxes and not (lines and lines[-1].start >= boxes[-1].end and _BARE.match(lines[-1].text)):
        if not letters and hedges.holds_denial(undecorated(boxes[-1].text)):
            return Stated([])
        return _in_context(text, boxes[-1], Stated(_last_answers(text, boxes), True), letters)
    if not lines:
        return None
    # If a sentence follows an earlier mark, it is a step of the solution and not another answer.
    rivals = [line for line in lines[:-1] if " " not in first_sentence(line.text)]
    last, stated = lines[-1], Stated(_last_answers(text, [*rivals, lines[-1]]))
    if opening := _OPENING.match(text, text.index(last.text, last.start)):
        last = Span(last.start, opening.end(), opening[0].removeprefix("\\(").strip("*$("))
        if hedges.is_restated(text, last.end, last.text):
            stated.answers[-1] = re.split(r",? \(?or\b", stated.answers[-1])[0]
    return _in_context(text, last, stated, letters)


def _standing(text: str, boxes: list[Span]) -> list[Span]:
    """The boxes without a last one that only contrasts with the one before, as in `18, not 17`."""
    differ = len(boxes) > 1 and boxes[-1].text != boxes[-2].text
    return boxes[:-1] if differ and hedges.is_negated(text, *boxes[-1][:2]) else boxes


def _in_context(text: str, span: Span, stated: Stated, letters: bool) -> Stated:
    """Drop the answers if the words around the last one deny it, and add any that they offer."""
    if hedges.is_denied(text, span.start, span.end, marked=True):
        return Stated(hedges.corrections(text, span.end))
    offers = hedges.other_offers(text, span.end, span.text)
    offers += hedges.earlier_offers(text, span.start, span.text)
    # A letter is an alternative only to a letter, and a number only to a number.
    lettered = letters or undecorated(span.text).strip("()").isalpha()
    offers = [x for x in offers if undecorated(x).strip("()").isalpha() == lettered]
    return stated._replace(answers=stated.answers + offers)


def first_sentence(text: str) -> str:
    return re.split(r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])\.\**\s", text, maxsplit=1)[0]


def undecorated(text: str) -> str:
    """Remove markdown, math delimiters, LaTeX's text commands and a closing full stop."""
    text = _WRAPPER.sub(r"\1", _WRAPPER.sub(r"\1", text))
    text = re.sub(r"\*\*|__|`|\\?\$|(?<!\\)\\[()\[\]]", "", text)
    return text.strip("*_\"'“” \t\n").rstrip(".").strip("*_\"'“” \t\n")


def _is_heading(mark: re.Match[str]) -> bool:
    """Whether this is `Answer:` as the title of a solution, with sentences on the lines below."""
    sentence = "\n" in mark[0] and len(re.findall(r"(?<!\S)[A-Za-z]{2,} ", mark["text"])) > 1
    final = mark.string[: mark.start()].lower().endswith("final ")
    return sentence and not final and bool(mark.string[mark.end("text") :].strip())


def _boxes(text: str) -> Iterator[Span]:
    position = 0
    while match := _BOX.search(text, position):
        position, content, depth = match.end(), match[1], 1
        if content is None:
            for brace in re.compile(r"\\.|[{}]").finditer(text, position):
                depth += {"{": 1, "}": -1}.get(brace[0], 0)
                if depth == 0:
                    content, position = text[position : brace.start()].strip(), brace.end()
                    break
            else:  # the token limit has cut the box off, so the final answer is missing
                yield Span(match.start(), len(text), "")
                return
        if content:  # an empty box is an echo of the instructions
            yield Span(match.start(), position, re.sub(r"^\\boxed\{(.*)\}$", r"\1", content))


def _last_answers(text: str, spans: list[Span]) -> list[str]:
    """The last span's text, and those of earlier spans that words such as `or` connect to it."""
    first = len(spans) - 1
    while first and spans[first - 1].end <= spans[first].start:
        if not _CONNECTOR.fullmatch(text, spans[first - 1].end, spans[first].start):
            break
        first -= 1
    return [span.text for span in spans[first:]]
