"""The `choice` reward: 1 if the response picks the right option by its letter, A to J."""

import re
from typing import Any

from glassloop.rollout.rewards.extract import stated_answers, undecorated
from glassloop.rollout.rewards.grades import binary_result
from glassloop.rollout.thinking import without_thinking

# If words follow a letter, it must be a capital, and neither the article `A` nor the pronoun `I`.
_LETTER = (
    r"(?:(?i:option|choice|letter) )?[(\[]?"
    r"([A-Ja-j](?= *$|[)\]:,/!]|\.(?!\w)| (?:or|and|is|because|since)\b| [-–(])"
    r"|[B-HJ](?= )|A(?= \W))"
)
_LEADING = re.compile(rf"[\s>#:*-]*{_LETTER}", re.M)
# This matches a second letter that is offered along with the first, as in `A or B`.
_FURTHER = re.compile(
    r"(?:[^\n.]*?\bor(?: maybe| perhaps| possibly)? |[\s)\].,;/&]*(?:and )?)"
    r"(?i:option )?\(?\b([A-J]|[b-hj])(?=\)|[.,;/]|\s*$| or | and |\s[A-J]\b)",
    re.M,
)
_LABEL = re.compile(r"(?<!\S)\(?([A-J])[).:]\s+(?=\S)")
_IN_PROSE = re.compile(
    r"(?:(?i:option|choice|choose|select|pick|go with|it is|it's) \(?|(?<!\S)\()([A-J])\b(?![-'])"
    r"|\b([A-J])\)? is (?:the )?(?:correct|right|best|answer)"
    r"|\b(?i:therefore|so|thus|hence|think),? ([A-J])$"
)


def choice_reward(response: str, answer: Any, row: dict[str, Any] | None = None) -> dict[str, Any]:
    gold, found = choice_gold(answer), final_letter(without_thinking(response))
    return binary_result(found == gold, found)


def choice_gold(answer: Any) -> str:
    if isinstance(answer, str) and (letter := final_letter(answer)):
        return letter
    raise ValueError("it needs the letter of one option, A to J")


def final_letter(text: str) -> str | None:
    """The option that the text picks in the end. None if it picks none, or several."""
    if stated := stated_answers(text, letters=True):
        letters = {x for answer in stated.answers for x in _letters(undecorated(answer))}
    else:
        text = undecorated(text)
        last_line = text.rpartition("\n")[2]
        # After a list of the options, only a line that is not one of them can choose.
        if _lists_options(text):
            letters = set() if _LABEL.search(last_line) else _letters(last_line)
        else:
            letters = _letters(last_line) or _leading(text)
    return letters.pop() if len(letters) == 1 else None


def _letters(text: str) -> set[str]:
    if _lists_options(text):
        return set()
    return _leading(text) or _in_prose(text)


def _leading(text: str) -> set[str]:
    match = _LEADING.match(text)
    if not match or re.match(r"\)? is (?:not|wrong|incorrect)", text[match.end() :]):
        return set()
    return _with_further(text, match)


def _in_prose(text: str) -> set[str]:
    sentence = re.split(r"[.!?]\s+", text)[-1]
    if re.search(r"\b(?:not|wrong|incorrect)\b|n't", sentence):
        return set()
    return {x for match in _IN_PROSE.finditer(sentence) for x in _with_further(sentence, match)}


def _with_further(text: str, match: re.Match[str]) -> set[str]:
    further = _FURTHER.match(text, match.end())
    return {letter.upper() for m in (match, further) if m for letter in m.groups() if letter}


def _lists_options(text: str) -> bool:
    labels = "".join(_LABEL.findall(text))
    starts = {m[1] for line in text.split("\n") if (m := _LABEL.match(line.lstrip(" -*")))}
    return len(starts) > 1 or any(pair in labels for pair in ("AB", "BC", "CD"))
