"""The `math` reward. It compares plain numbers as fractions, and all else with math-verify."""

import logging
import re
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

from glassloop.rollout.rewards.grades import binary_result
from glassloop.rollout.rewards.notation import (
    Number,
    final_math,
    math_gold,
    read_number,
    split_clock,
    with_decimal_point,
)
from glassloop.rollout.thinking import without_thinking

# math-verify warns that its timeouts are off. They work on the main thread only, and would turn a
# timeout into a wrong answer, so the grader's deadline is used instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# `final_math` has removed units. math-verify would also remove the variables of `2t` and `4ab`.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=LatexNormalizationConfig(malformed_operators=True, units=False),
)
# If a name or plain arithmetic stands left of `=`, the answer is the right side alone.
_NAME_OR_SUM = re.compile(r"\\?[A-Za-z]+(?:_\w)? ?|(?:[^A-Za-z<>]|\\times|\\cdot|\\div|\\frac)*")
_TOWER = re.compile(r"\^\{[^{}]*[!^]")


def math_reward(response: str, answer: Any, row: dict[str, Any] | None = None) -> dict[str, Any]:
    gold, response = math_gold(answer), without_thinking(response)
    found = final_math(response, bare=_is_words(gold) and len(response.split()) == 1)
    if found is None:
        return binary_result(False, None)
    (gold, gold_half), (found, half) = split_clock(gold), split_clock(found)
    if gold_half and half and gold_half != half:
        return binary_result(False, f"{found} {half}")
    right = any(_equal(form, found) for form in (with_decimal_point(gold), gold) if form)
    pred = _compact(found)
    if not (right and _TOWER.search(found)):  # it matched as text, and is too large to evaluate
        with suppress(Exception):
            pred = _normal_form(found)
    return binary_result(right, pred)


def _equal(gold: str, found: str) -> bool:
    if _compact(gold) == _compact(found):
        return True
    if _is_words(gold) or _is_words(found):  # as products of letters, anagrams would be equal
        return _compact(gold).lower() == _compact(found).lower()
    a, b = _number(gold), _number(found)
    stated = [number for side in _sides(found) if (number := read_number(side))]
    if not all(number.matches(stated[0]) for number in stated):  # as in `x = 17 = 18`
        return False
    if a and b:
        names = set(re.findall(r"^([a-z]) ?=", f"{gold}\n{found}", re.M))
        return a.matches(b) and len(names) < 2  # the line x = 5 is not the line y = 5
    expected, given = _parsed(gold), _parsed(found)
    if expected is None or given is None:
        return False
    return _verify(expected, given) and not _vacuous(expected, given)


def _verify(expected: Any, given: Any) -> bool:
    return verify(
        expected,
        given,
        numeric_precision=100,  # smaller differences count as zero
        allow_set_relation_comp=True,
        timeout_seconds=None,
        raise_on_error=True,
    )


def _vacuous(expected: Any, given: Any) -> bool:
    """Whether they only share having no solution, for which math-verify calls equations equal."""
    if not (expected.has(sympy.Eq) and given.has(sympy.Eq)):
        return False
    with suppress(Exception):  # Solving is slow, so equal sides settle it first.
        if _verify(*(value.replace(sympy.Eq, sympy.Tuple) for value in (expected, given))):
            return False
    for equation in given.atoms(sympy.Eq):
        with suppress(Exception):  # What cannot be solved was not compared by its solutions.
            if not sympy.solve(equation, equation.free_symbols):
                return True
    return False


def _normal_form(text: str) -> str:
    if number := _number(text):
        return str(number)
    value = _parsed(text)
    if value is None:
        return text.lower()
    if isinstance(value, sympy.FiniteSet):
        return "{" + ", ".join(sorted(str(item.doit()) for item in value.args)) + "}"
    return str(value.doit() if isinstance(value, sympy.Expr | sympy.Tuple) else value)


def _number(text: str) -> Number | None:
    """The answer's value if it is rational, as in `2^{-1}` or `x = 1 + 2 = 3`. Otherwise None."""
    *left, last = _sides(text)
    is_list = "," in re.sub(r"\d,\d{3}", "", "=".join(left))
    if is_list or (left and not _NAME_OR_SUM.fullmatch(left[0])):
        return None
    if number := read_number(last):
        return number
    value = _parsed(last)
    if isinstance(value, sympy.FiniteSet) and len(value.args) == 1:
        value = value.args[0]
    if isinstance(value, sympy.Expr) and (value := value.doit()).is_Rational:
        return Number(Fraction(value.p, value.q))
    return None


def _sides(text: str) -> list[str]:
    """Split at each `=` outside braces, and so not at that of `\\sum_{j=1}`."""
    sides, depth = [""], 0
    for piece in re.split(r"(\\.|[{}=])", text):
        depth += {"{": 1, "}": -1}.get(piece, 0)
        if piece == "=" and depth <= 0:
            sides.append("")
        else:
            sides[-1] += piece
    return sides


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Any:
    """The sympy value, or None for what is not mathematics."""
    # The parser would multiply the letters of words, join `1 8` and divide `4:30`.
    if _is_words(text) or re.search(r" [a-z]{5}|\d \d+$|\d:\d\d\b", text):
        return None
    text = re.sub(r"(?<![\w^])(\d+) ?\((?=[-\d.\\])", r"\1\\cdot(", text)  # it reads 2(3) as 2 + 3
    # math-verify rounds floats, so each decimal is written as a fraction first.
    text = re.sub(r"(?<![\d,])(\d{1,3}(?:,\d{3})+|\d*)\.(\d+)", _as_fraction, text)
    values = parse(
        rf"\boxed{{{text}}}",
        [_LATEX],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
        raise_on_error=True,
    )
    return values[0] if values else None


def _as_fraction(decimal: re.Match[str]) -> str:
    digits = (decimal[1].replace(",", "") + decimal[2]).lstrip("0") or "0"
    return rf"\frac{{{digits}}}{{1{'0' * len(decimal[2])}}}"


def _is_words(text: str) -> bool:
    return bool(re.fullmatch(r"\(?[A-Z]\)?|(?!infinity)[A-Za-z]{3,}(?:[ '-][A-Za-z]+)*", text))


def _compact(text: str) -> str:
    return re.sub(r"^\(([A-Za-z])\)$", r"\1", re.sub(r"(?<!\d) | (?!\d)", "", text))


# The parser and the simplifier are slow on first use. Warm them up before any deadline runs.
_equal(r"\frac{x}{2}", r"\sqrt{2} + x")
