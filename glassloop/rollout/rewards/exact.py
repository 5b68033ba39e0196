"""The `exact` reward: 1 if the answer equals the gold text, apart from case, spacing and markup."""

import re
import unicodedata
from typing import Any

from glassloop.rollout.rewards.extract import first_sentence, gold_text, stated_answers, undecorated
from glassloop.rollout.rewards.grades import binary_result
from glassloop.rollout.rewards.notation import final_math, read_number
from glassloop.rollout.thinking import without_thinking


def exact_reward(response: str, answer: Any, row: dict[str, Any] | None = None) -> dict[str, Any]:
    gold, response = exact_gold(answer), without_thinking(response)
    found = _final_text(response)
    if found != gold and read_number(gold):  # a number may come in a sentence, or with a unit
        found = _normal_form(final_math(response) or "") or found
    return binary_result(found == gold, found or None)


def exact_gold(answer: Any) -> str:
    if gold := _final_text(gold_text(answer)):
        return gold
    raise ValueError("it needs one text or number")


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
