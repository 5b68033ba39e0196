"""The options of a multiple-choice row, where columns hold them, and their place in the prompt."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from string import ascii_uppercase as LETTERS
from typing import Any

from glassloop.rollout.data.columns import DataRow, find_field, from_cell, in_metadata, is_blank

NAMES = ("options", "choices", "answer_choices", "answer_options", "endings")
COLUMNS = (*in_metadata(NAMES), "question.choices")
# The name of a column or key that holds one option: A, opa, option_a, answerA, choice1, ending0.
_ONE_OPTION = re.compile(r"(?i)(|op|opt|option|choice|ans|answer|ending)[ _-]?([a-z]|\d\d?)")
_LABEL = r"[(\[（]?{}\s?[.):\]．）：、]"  # as in "A.", "(A)" and "a )"
_ANY_LABEL = re.compile(r"(?<![A-Za-z])[A-Za-z](?:\s?[.):\]．）：、\"']|\*\*| - |\t)")


def options_of(row: DataRow) -> list[str]:
    """The options' texts, in the order of their letters. Empty if the row has none."""
    return find_options(row)[0]


def find_options(row: DataRow, names: Iterable[str] = COLUMNS) -> tuple[list[str], list[str]]:
    """The options' texts, and the columns that they come from."""
    for name in names:
        if options := _texts(_listed(from_cell(find_field(row, name)))):
            return options, [name]
    for prefix, keys in option_series(tuple(row)).items():
        options = _texts([row[key] for key in keys])
        if options and _are_options(row, prefix, keys):
            return options, keys
    return [], []


@lru_cache(64)
def option_series(keys: tuple[str, ...]) -> dict[str, list[str]]:
    """Each run of two or more keys that counts from A, 0 or 1, by the prefix that they share."""
    marked: dict[str, dict[str, str]] = {}
    for key in keys:
        if match := _ONE_OPTION.fullmatch(str(key).strip("() ")):
            marked.setdefault(match[1].lower(), {})[match[2].upper()] = key
    found = {}
    for prefix, by_mark in marked.items():
        numbers = map(str, range("0" not in by_mark, len(LETTERS)))
        run = []
        for mark in LETTERS if "A" in by_mark else numbers:
            if mark not in by_mark:
                break
            run.append(by_mark[mark])
        if len(run) > 1:
            found[prefix] = run
    return found


def lettered(options: list[str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, options, strict=False))


def shows_options(prompt: str, options: list[str]) -> bool:
    """Whether each option follows a letter in the prompt. Spaces and punctuation may differ."""
    reach = 3 * max(map(len, options)) + 20
    wanted = set(LETTERS[: len(options)])
    labels = [match for match in _ANY_LABEL.finditer(prompt) if match[0][0].upper() in wanted]
    texts = [_letters(prompt[label.end() : label.end() + reach]) for label in labels]
    return {label[0][0].upper() for label in labels} == wanted and all(
        any(text.startswith(option) for text in texts) for option in map(_letters, options)
    )


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text).casefold()


def _are_options(row: DataRow, prefix: str, keys: list[str]) -> bool:
    """Columns a and b may be a sum's operands, and answer1 and answer2 two right answers."""
    if prefix not in ("", "ans", "answer") or keys[:4] == list("ABCD") or keys[0] == "answerA":
        return True
    others = (value for key, value in row.items() if key not in keys and isinstance(value, str))
    return not {value.strip("() ").upper() for value in others}.isdisjoint(LETTERS[: len(keys)])


def _listed(cell: Any) -> list[Any]:
    """The options in one cell."""
    if isinstance(cell, str):
        return _split(cell)
    if isinstance(cell, dict):
        if isinstance(texts := find_field(cell, "text"), list):  # ARC: {text: [...], label: [...]}
            labels = find_field(cell, "label")
            is_labelled = isinstance(labels, list) and len(labels) == len(texts)
            return (is_labelled and _listed(dict(zip(labels, texts, strict=True)))) or texts
        runs = option_series(tuple(cell)).values()
        return next(([cell[key] for key in run] for run in runs if len(run) == len(cell)), [])
    if isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell):
        texts = [_first(item, ("text", "value", "content")) for item in cell]
        return _listed({"text": texts, "label": [_first(item, ("label", "key")) for item in cell]})
    return cell if isinstance(cell, list) else []


def _first(item: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if key in item), None)


def _split(text: str) -> list[str]:
    """The options in a text such as "a ) 38 , b ) 27", where the letters follow each other."""
    parts = [text]
    for letter in LETTERS:
        label = rf"(?i)(?:^|[\s,;])\s?{_LABEL.format(letter)}"
        if len(halves := re.split(label, parts[-1], maxsplit=1)) == 1:
            break
        parts[-1:] = halves
    return [] if parts[0].strip() else [part.strip(" ,;\n") for part in parts[1:]]


def _texts(options: list[Any]) -> list[str]:
    """The options as text, without the letters that they bring along or a table's blank cells."""
    if any(isinstance(option, dict) for option in options):
        return []
    texts = ["" if is_blank(option) else str(option).strip() for option in options]
    while texts and not texts[-1]:
        texts.pop()
    if not 2 <= len(texts) <= len(LETTERS):
        return []
    labels = [re.match(_LABEL.format(LETTERS[n]), text, re.I) for n, text in enumerate(texts)]
    if all(labels):
        return [label.string[label.end() :].strip() for label in labels if label]
    return texts
