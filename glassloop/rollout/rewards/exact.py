"""The `exact` reward: 1 if the answer equals the gold text, apart from case, spacing and markup."""

import re
import unicodedata
from typing import Any

from glassloop.rollout.rewards.extract import (
    first_sentence,
    gold_entries,
    gold_text,
    stated_answers,
    undecorated,
)
from glassloop.rollout.rewards.grades import binary_result
from glassloop.rollout.rewards.notation import (
    final_math,
    read_number,
    split_clock,
    with_decimal_point,
)
from glassloop.rollout.thinking import without_thinking


def exact_reward(response: str, answer: Any, row: dict[str, Any] | None = None) -> dict[str, Any]:
    golds, response = exact_gold(answer), without_thinking(response)
    found = _final_text(response)
    # A number may come in a sentence, or with a unit.
    if found not in golds and any(map(read_number, golds)):
        number = _normal_form(split_clock(final_math(response) or "")[0])
        found = number if number in golds or (all(map(read_number, golds)) and number) else found
    return binary_result(found in golds, found or None)


def exact_gold(answer: Any) -> list[str]:
    """The texts that are right. The entries of a list are other names for the same answer."""
    golds = [_final_text(gold_text(entry)) for entry in [*gold_entries(answer), answer]]
    golds += [_normal_form(number) for gold in golds if (number := with_decimal_point(gold))]
    if not any(golds):
        raise ValueError("it needs a text or number, or a list of them")
    return list(filter(None, dict.fromkeys(golds)))


def _final_text(text: str) -> str:
    answers = [text]
    if stated := stated_answers(text):
        whole = stated.boxed or "<answer>" in text
        answers = [answer if whole else first_sentence(answer) for answer in stated.answers]
    return ", ".join(dict.fromkeys(map(_normal_form, answers)))


def _normal_form(text: str) -> str:
    text = unicodedata.normalize("NFC", undecorated(text) or text).replace("−", "-")
    text = " ".join(text.casefold().split())
    number = read_number(text)
    # A number with leading zeros, such as 007, is an identifier, so it is compared as text.
    return f"{number}{number.suffix}" if number and not re.match(r"0\d", text) else text
