"""The `choice` reward: 1 if the response picks the right option by its letter, A to J."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from glassloop.rollout.data.columns import find_field, from_cell
from glassloop.rollout.data.options import COLUMNS, options_of
from glassloop.rollout.rewards.extract import gold_entries, gold_text, stated_answers, undecorated
from glassloop.rollout.rewards.grades import binary_result
from glassloop.rollout.rewards.hedges import is_denied, other_offers
from glassloop.rollout.thinking import without_thinking

LETTERS = "ABCDEFGHIJ"
# The ways in which a gold answer can name an option. If several fit, the earlier one is taken.
READINGS = ("its label", "its letter", "an index from 0", "its text", "an index from 1")

# If words follow a letter, it must be a capital, and neither the article `A` nor the pronoun `I`.
_LETTER = (
    r"(?:(?i:option|choice|letter) )?[(\[]?"
    r'([A-Ja-j](?= *$|[)\]:,/!"]|\.(?!\w)| (?:or|and|is|as|because|since)\b| [-–(])'
    r"|[B-HJ](?= )|A(?= \W))"
)
_LEADING = re.compile(rf"[\s>#:*✅✔️👉-]*{_LETTER}", re.M)
# This matches a second letter that is offered along with the first, as in `A or B`. Letters in an
# option's own text are not, as in `(B) I and II` or `(B) Vitamin A or D`.
_FURTHER = re.compile(
    r"(?:(?:(?!\b[A-J]\b(?! think))[^\n.])*?\bor |[^\n.]*?\bor (?:maybe|perhaps|possibly) "
    r"|(?![).:] +[A-J](?![).:]|$))[\s)\].,;/&]*(?:and )?)"
    r"(?i:option )?\(?\b([A-J]|[b-hj])(?=\)|[.,;/]|\s*$| or | and | are both |\s[A-J]\b)",
    re.M,
)
_LABEL = re.compile(r"(?<!\S)\(?([A-J])[).:]\s+(?=\S)")
_IN_PROSE = re.compile(
    r"(?:(?i:option|choice|choose|select|pick|go with|it is|it's) \(?|(?<!\S)\()([A-J])\b(?![-'])"
    r"|\b(?:leaves|left with|(?:choice|correct \w+) is) ([A-J])$"
    r"|\b([A-J])\)? is (?:the )?(?:correct|right|best|answer)"
    r"|\b(?i:therefore|so|thus|hence|think|sorry)[,:]? ([A-J])$"
)
_IS_NOT = re.compile(r"\)? (?:(?:is|does|can|could|would|will)(?: ?not|n['’]t)|can['’]t)\b")
_CONCLUDES = re.compile(
    r"\b(?:so|thus|hence|therefore|answer|correct|right|best|choose|pick|select|go with)\b"
    r"|\b(?:wait|sorry)\b|\bit(?: is|'s) \(?(?-i:[A-J])\b",
    re.I,
)
_SPACES = re.compile(r"(?:\\q?quad|\\[,; ]|[ ~])+")


def choice_reward(response: str, answer: Any, row: dict[str, Any] | None = None) -> dict[str, Any]:
    gold, found = choice_gold(answer, row or {}), final_letter(without_thinking(response))
    return binary_result(found == gold, found)


def choice_gold(answer: Any, row: dict[str, Any], reading: str | None = None) -> str:
    """The right option's letter. `reading` is how the row's source names its options, if known."""
    letters = _readings(answer, row)
    if letter := letters.get("its label") or letters.get(reading or ""):
        return letter
    if reading and _index(answer) is not None:
        raise ValueError(f"the source's other rows name an option by {reading}, which this is not")
    if own := best_readings([(answer, row)]):
        return letters[own[0]]
    if letters:
        raise ValueError("nothing tells whether it counts the options from 0 or from 1")
    raise ValueError(
        "it needs the letter of one option, A to J; or, if a column holds the options, "
        "the index or the text of one"
    )


def best_readings(golds: Iterable[tuple[Any, dict[str, Any]]]) -> list[str]:
    """The readings that fit the most of a source's gold answers and rows, the likeliest first.

    An integer counts from 0 by convention. Digits in a text have no convention, so the list is
    empty if only the two ways of counting fit them, and equally well.
    """
    fits: Counter[str] = Counter()
    has_text = False
    for answer, row in golds:
        fits.update(letters := list(_readings(answer, row)))
        has_text |= bool(letters) and isinstance(gold_entries(answer)[0], str)
    best = [name for name in READINGS if fits[name] == max(fits.values(), default=None)]
    if has_text and best[:1] == ["an index from 0"] and len(best) > 1:
        return ["its text", best[0]] if "its text" in best else []
    return best


def _readings(answer: Any, row: dict[str, Any]) -> dict[str, str]:
    """The letter that a gold answer stands for, by each reading that fits it."""
    entries, options = gold_entries(answer), options_of(row)
    if len(entries) != 1:
        return {}
    text, index = gold_text(entries[0]).strip(), _index(answer)
    places = {"its label": _place(text, _labels(row)), "its text": _place(text, options)}
    if index is not None:
        places |= {"an index from 0": index, "an index from 1": index - 1}
    known = dict(enumerate(LETTERS[: len(options)]))
    letters = {name: known[place] for name, place in places.items() if place in known}
    # The option `B vitamins` is not the letter B.
    if ("its text" not in letters or len(text) == 1) and (letter := final_letter(text)):
        letters["its letter"] = letter
    return letters


def _index(answer: Any) -> int | None:
    text = " ".join(map(gold_text, gold_entries(answer)))
    return int(float(text)) if re.fullmatch(r"\s*\d\d?(\.0)?\s*", text) else None


def _labels(row: dict[str, Any]) -> list[str]:
    """The numbers that the row gives its options, as ARC's `1` to `4`."""
    for cell in (from_cell(find_field(row, name)) for name in COLUMNS):
        if isinstance(cell, dict):
            cell = cell["label"] if isinstance(cell.get("label"), list) else list(cell)
        elif isinstance(cell, list):
            cell = [item.get("label") for item in cell if isinstance(item, dict)]
        else:
            continue
        return sorted((str(label) for label in cell if str(label).isdecimal()), key=int)
    return []


def _place(text: str, names: list[str]) -> int | None:
    """Where the text is among the names, if it is there exactly once."""
    for fold in (str.strip, lambda name: name.strip().casefold()):
        if places := [i for i, name in enumerate(names) if text and fold(name) == fold(text)]:
            return places[0] if len(places) == 1 else None
    return None


def final_letter(text: str) -> str | None:
    """The option that the text picks in the end. None if it picks none, or several."""
    if stated := stated_answers(text, letters=True):
        answers = [_SPACES.sub(" ", undecorated(answer)) for answer in stated.answers]
        if any(map(_lists_options, answers)):
            return None
        letters = {x for answer in answers for x in _leading(answer, True) or _in_prose(answer)}
    else:
        letters = _unmarked(undecorated(text))
    return letters.pop() if len(letters) == 1 else None


def _unmarked(text: str) -> set[str]:
    last_line = text.rpartition("\n")[2]
    concludes = _CONCLUDES.search(last_line) or (_leading(last_line) and len(last_line) < 4)
    if _opens_with_answer(text) and not concludes:
        return _leading(text)
    # After a list of the options, only a line that is not one of them can choose.
    if _lists_options(text):
        return set() if _LABEL.search(last_line) else _letters(last_line)
    return _letters(last_line) or _leading(text)


def _opens_with_answer(text: str) -> bool:
    """Whether the first paragraph is one option, and not the first in a review of them all."""
    opening, _, rest = text.partition("\n\n")
    label = re.fullmatch(r"\(?([A-J])(?:[).:].*)?", opening)
    if not (label and rest) or _lists_options(opening):
        return False
    return not (_LABEL.match(rest) or (label[1] == "A" and "B" in _LABEL.findall(rest)))


def _letters(text: str) -> set[str]:
    # `A is a gas. That leaves B.` opens with a letter that it only discusses.
    if re.match(r"[A-J] is (?!the |correct|right|best).*[.!?] ", text) and _in_prose(text):
        return _in_prose(text)
    return _leading(text) or _in_prose(text)


def _leading(text: str, marked: bool = False) -> set[str]:
    """After a mark, the words that follow a label are the option, as in `(B) does not change`."""
    match = _LEADING.match(text)
    if not match or is_denied(text, *match.span(1), marked):
        return set()
    is_label = marked and text.startswith(")", match.end())
    if _IS_NOT.match(text, match.end()) and not is_label:
        return set()
    return _with_further(text, match)


def _in_prose(text: str) -> set[str]:
    sentence = re.split(r"[.!?]\s+", text)[-1]
    claim = re.split(r",? (?:because|since) ", sentence)[0]  # a reason may well be negative
    sentence = claim if _IN_PROSE.search(claim) else sentence
    if re.search(r"\b(?:not|wrong|incorrect)\b|n't", sentence):
        return set()
    matches = list(_IN_PROSE.finditer(sentence))
    kept = [m for m in matches if not is_denied(sentence, *m.span(m.lastindex or 0))]
    return {x for match in kept for x in _with_further(sentence, match)}


def _with_further(text: str, match: re.Match[str]) -> set[str]:
    further = _FURTHER.match(text, match.end())
    letters = {letter.upper() for m in (match, further) if m for letter in m.groups() if letter}
    return letters | {x for x in other_offers(text, match.end()) if x in LETTERS}


def _lists_options(text: str) -> bool:
    labels = "".join(_LABEL.findall(text))
    starts = {m[1] for line in text.split("\n") if (m := _LABEL.match(line.lstrip(" -*")))}
    return len(starts) > 1 or any(pair in labels for pair in ("AB", "BC", "CD"))
