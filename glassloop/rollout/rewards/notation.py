"""Reads mathematical answers as people write them, in prose and with units. It needs no sympy."""

import math
import re
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from typing import Any, NamedTuple

from glassloop.rollout.rewards.extract import (
    first_sentence,
    gold_entries,
    gold_text,
    stated_answers,
    undecorated,
)
from glassloop.rollout.rewards.hedges import is_denied, other_offers

# Commas count as thousands separators only in groups of three.
_DIGITS = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE = rf"(?:{'|'.join(_SCALES)})"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<whole>\d+) (?=\d+/))?(?P<top>{_DIGITS})(?: ?/ ?(?P<low>{_DIGITS}))?"
    rf" ?(?:(?P<scale>{_SCALE}(?: {_SCALE})?)|(?P<suffix>%|_\d+))?"
)
# A formula in math delimiters, or a number with any arithmetic attached to it. By pandoc's rule,
# a dollar sign before a digit closes nothing, which tells prices from formulas.
_MENTION = re.compile(
    r"\$\$[^$]+\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\\)\$(?:\\\$|[^$\n])+(?<![\s\\])\$(?!\d)"
    r"|(?<!\\)\$ [^$\n]*\\[^$\n]* \$(?!\d)"
    r"|-?\d*(?:\\[dt]?frac|\\sqrt)(?:\{(?:[^{}]|\{[^{}]*\})*\})+"
    rf"|(?<![\w^])(?<!\^\{{)-?(?:\\?[$€£]|√)?-?(?:\d+ (?=\d+/\d))?{_DIGITS}"
    rf"(?:[/^:√]{_DIGITS}| ?(?:π|\\?pi\b)|[ *]?\\?sqrt[({{]\d+[)}}])*"
    rf"(?:\\?%| percent|(?: {_SCALE}(?:ths?)?)+| ?[ap]\.?m\b)?",
    re.S,
)
_MATH_WORD = r"(?:(?:arc)?(?:sin|cos|tan|cot|sec(?= ?[(a-z]\b)|csc)h?|sqrt|log|exp|infinity)\b"
_WORD = rf"(?<![\\a-zA-Z])(?!{_MATH_WORD})[a-zA-Z]{{3,}}"
_UNIT = r"(?:[kcm]?m|[km]?g|m?[lL]|ft|in|oz|lb|hr|mi|yd|sq|[ap]\.?m|s|h)\b"
# These are applied in order, to the gold answer and the response alike.
_REWRITES = [
    (r"\\(?:left|right)(?![a-z])\.?|\\displaystyle|\\!\s*|[€£¥]", ""),
    (r"(?<=\d)(?:\{,\}|\\,)(?=\d{3})", ","),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s+", " "),
    (r"(?:\^ ?\\circ|\^\{ ?\\circ ?\}|°|\\degree)(?: ?[CF]\b)?", ""),
    (r"\\[dt]?frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\\%|(?<=\d) ?percent\b", "%"),
    (r"(?<=\d)_\{(\d+)\}$", r"_\1"),
    (r"(?<=\d)(?:st|nd|rd|th|\^\{(?:st|nd|rd|th)\})$", ""),
    (r"^(?:\\approx|≈|=|(?:an?|the) (?=[a-z]{3}))|(?<=\S) \([a-z ]{3,}\)$", ""),
    (rf"^{_WORD}[A-Za-z ]*= ?", ""),
    (r",? +(?:and|or) +", ", "),
    # Two equations side by side, as in `x=1 x=2` or `a=1 \quad b=2`, make a list.
    (r"(?<=[\d}])(?:[ ;]{2,}|;| ?\\\\ *)(?=[a-z](?:_\d)? ?=)(?!.*\\end)", ", "),
    (r"^(([a-z]) ?=[^=,]*\d) (?=\2 ?=)", r"\1, "),
    (r"√(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"(?<![\\a-z])pi\b|π", r"\\pi "),
    ("∞", r"\\infty "),
    ("[×·]", r"\\times "),
    ("²", "^2"),
    ("³", "^3"),
]
_ASIDE = re.compile(
    r" (?:because|since|which|as|not|i\.e)\b| \((?!or\b)(?=[^)]*[a-z]{3})|(?<=\d) \([\d.%]+\)"
)
_BOUND = re.compile(r"[\W_]*(?:strictly )?(?:\w+er|more|less) than\b")  # it gives no value
_CLOCK = re.compile(r"(\d\d?(?::\d\d)?)[ ~\\,]*([ap])\.? ?m", re.I)
_TEXT_UNIT = re.compile(r"(?<=\S) *\\(?:text|textrm|mbox|mathrm) ?\{([^{}\d]*)\}(?:\^\{?\d\}?)?$")
_PLAIN_UNIT = re.compile(
    rf"(.*(?:[\d}}%]|\\pi|{'|'.join(_SCALES)})) *"
    rf"(?:(?<= )(?!{'|'.join(_SCALES)}){_WORD}|(?<= ){_UNIT}|(?=[a-z]{{2}}){_UNIT}"
    r"|/(?:hr|day|[a-z]{4}))"
    r"[a-zA-Z ./'-]*(?:\^\{?\d\}?)?"
)


class Number(NamedTuple):
    value: Fraction
    suffix: str = ""  # `%`, or a base such as `_8`

    def matches(self, other: "Number") -> bool:
        """A suffix may be left out, and 25% is also 0.25."""
        if self.value == other.value:
            return self.suffix == other.suffix or not (self.suffix and other.suffix)
        a, b = (n.value / 100 if n.suffix == "%" else n.value for n in (self, other))
        return a == b

    def __str__(self) -> str:
        # Decimal is used because Python refuses to print an int of over 4,300 digits.
        top, low = Decimal(self.value.numerator), Decimal(self.value.denominator)
        context = Context(prec=top.adjusted() + 4 * low.adjusted() + 8)
        quotient = context.divide(top, low)
        return f"{top}/{low}" if context.flags[Inexact] else f"{quotient:f}"


def read_number(text: str) -> Number | None:
    """The exact value of a plain number or fraction."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}(?=%?$)", r" \1/\2", text)
    match = _NUMBER.fullmatch(" ".join(text.split()))
    if not match:
        return None
    whole, top, low = (
        Fraction(Decimal((match[part] or default).replace(",", "")))
        for part, default in [("whole", "0"), ("top", "0"), ("low", "1")]
    )
    if low == 0:
        return None
    scale = math.prod(_SCALES[word] for word in (match["scale"] or "").split())
    value = (whole + top / low) * scale
    return Number(-value if match["sign"] == "-" else value, match["suffix"] or "")


def math_gold(answer: Any) -> str:
    """The gold answer as bare LaTeX. The entries of a list are the parts of one answer."""
    parts = [final_math(gold_text(entry), bare=True) for entry in gold_entries(answer)]
    if not parts or any(not part or len(re.findall(rf"{_WORD} ", part)) > 5 for part in parts):
        raise ValueError(
            "it needs a number, LaTeX, or a solution that ends in `#### n`, `A: n` or a box"
        )
    return ", ".join(dict.fromkeys(map(str, parts)))


def with_decimal_point(gold: str) -> str | None:
    """`2.5` for a gold such as `2,5`, whose comma may be a decimal comma. Otherwise None."""
    is_ambiguous = re.fullmatch(r"-?\d+,\d+%?", gold) and not read_number(gold)
    return gold.replace(",", ".") if is_ambiguous else None


def split_clock(answer: str) -> tuple[str, str]:
    """A time of day and its `am` or `pm`. For any other answer, the second is empty."""
    return (answer[:-3], answer[-2:]) if _CLOCK.fullmatch(answer) else (answer, "")


def final_math(text: str, bare: bool = False) -> str | None:
    """The final answer as bare LaTeX. Answers given together make a list, as in `1, 2`.

    With `bare`, a text that marks no answer is itself the answer, even if it looks like prose.
    """
    text = re.sub("[−–]", "-", text)
    stated = stated_answers(text)
    if stated is None:
        bare = bare or not (_is_prose(text) or "\n" in text.strip())
        answers = [text] if bare else _mentioned(text)
    elif stated.boxed:
        answers = stated.answers
    else:
        answers = [answer for line in stated.answers for answer in _from_sentence(line)]
    found = list(dict.fromkeys(filter(None, map(_without_unit, answers))))
    # `0.25, or 25%` is one answer.
    first, *others = [read_number(answer) for answer in found] or [None]
    if first and all(other and first.matches(other) for other in others):
        return found[0]
    return ", ".join(found) or None


def _is_prose(text: str) -> bool:
    text = re.sub(r"\\(?:text\w*|mbox|begin|end)\{[^{}]*\}", "", text)
    return bool(re.search(rf"{_WORD}|\b(?:is|it|so|of|to|or)\b", text, re.I))


def _from_sentence(text: str) -> list[str]:
    if "\n" in text.strip() and not text.startswith(("$$", "\\[")):
        lines = text.split("\n")
        return _mentioned(text) if _is_prose(text) or "=" in text else lines
    text = first_sentence(text)
    if _BOUND.match(text):
        return []
    text = _ASIDE.split(text)[0]
    if not _is_prose(text):
        return [text.rstrip(",!")]
    # `18 dollars for 9 eggs` leads with its answer, and `She sells 9 for $18` ends with it.
    leads = "=" not in text and bool(re.match(r"[\W_]*\d", text))
    denied = any(is_denied(text, *match.span()) for match in _MENTION.finditer(text))
    return _mentioned(text, first=leads) or ([] if denied else [text])


def _mentioned(text: str, first: bool = False) -> list[str]:
    """The last (or first) number or formula in prose, with any that are offered along with it."""
    text = re.sub(r"\*\*|<<[^<>]*>>", "", text)
    runs: list[list[str]] = []
    offers: list[str] = []
    end = 0
    for match in _MENTION.finditer(text):
        if not re.search(r"\d|\\[a-z]|[-+]", match[0]) or is_denied(text, *match.span()):
            continue
        gap, end = text[end : match.start()], match.end()
        hedge = re.fullmatch(r"(?: [a-z]+)?[ ,(]*(?:or|and)(?: [a-z]+){0,3} (?:[a-z] ?= ?)?", gap)
        listed = re.fullmatch(r"[ ,;-]+", gap) and not re.match(r" (?!or|and)[a-z]", text[end:])
        hedged = hedge and re.search(r"\bor\b|^,? and $|= ?$", gap)
        if not runs or not (listed or hedged or match[0] in offers):
            runs.append([])
        offers = other_offers(text, end)
        runs[-1].append(match[0])
    return runs[0 if first else -1] if runs else []


def _without_unit(text: str) -> str:
    """An answer in normalised LaTeX, without its markup and its unit."""
    text = re.sub(r"\\?\$|(?<!\\)\\[()\[\]]", "", text).strip().rstrip(".")
    if clock := _CLOCK.fullmatch(undecorated(text)):
        return f"{clock[1]} {clock[2].lower()}m"
    unit = _TEXT_UNIT.search(text)
    if unit and not re.search(rf"\b(?:or|percent|[ie]|{'|'.join(_SCALES)})\b|%", unit[1]):
        head = text[: unit.start()]
        text = head if re.search(r"\d|\\pi", head) and not head.endswith(("^", ",", "=")) else text
    text = undecorated(re.sub(r"(?<=\w)\*\*(?=\d)", "^", text))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text).strip()
    plain = _PLAIN_UNIT.fullmatch(text)
    return plain[1] if plain and not _is_prose(re.sub("|".join(_SCALES), "", plain[1])) else text
