"""Reads the words around an answer, to see whether they deny it or offer another beside it.

Problems use the same words, as in `the number who cannot swim`. So a word counts only where the
sentence is about the answer itself.
"""

import re
from collections.abc import Iterator
from fractions import Fraction

BEFORE, AFTER = 80, 300  # how many characters around the answer are read

_CLOSERS = r"(?:\\[)\]]|[ \t$*_)\]}`\"'])*"
_OPENERS = r"(?:\\[(\[]|[ $*_(\[`\"']|\\boxed\{)*"
_NUMBER = r"-?\$?\d+(?:[.,/]\d+)*(?:\\?%)?"
_GOES_ON = r"(?:or|and|if|when|too|instead|as|depending|is|are|could|might|may|maybe|perhaps)\b"
_LETTER = rf"(?-i:[B-HJ]\b|[AI]\b(?! (?!{_GOES_ON})[a-z]))(?!['’])"
_VALUE = (
    r"(?P<value>\$[^$\n]+\$(?!\d)|\\\(.+?\\\)|-?(?:\\[dt]?frac|\\sqrt)(?:\{[^{}]*\})+"
    rf"|(?:\d+ (?=\d+/\d))?{_NUMBER}|{_LETTER})"
)
_NAMED = rf"(?: the)?(?: (?:option|choice|answer))?{_OPENERS}\Z"
_SAYS = r"(?: that)?(?: it is| it's| the(?: final| correct)?(?: answer is)?)?"
_DENIAL_BEFORE = re.compile(
    r"(?:(?:(?<! or )\bnot|n['’]t|\bcannot|\bnever|\b(?:unlikely|wrong|incorrect) to)\**(?: \w+ly)?"
    rf"(?: be)?(?: equal(?: to)?| choose| pick| select| go with| (?:think|believe|say){_SAYS})?"
    rf"|\bI doubt{_SAYS}|\bneither|\bnor|\b(?:other|rather) than|\binstead of"
    r"|\b(?:anything|any number|everything|all|options?) (?:but|except)"
    rf"|≠| !=|\\neq?){_NAMED}",
    re.I,
)
_DISMISSAL = re.compile(
    r"(?P<writer>\b(?:I|we)(?:['’]d| would| will| can| should)?(?: also| \w+ly)? )?"
    r"\b(?:(?:eliminat|exclud|reject|discard|avoid)(?:e|ed|ing)?|(?:rul|cross)\w* out)" + _NAMED,
    re.I,
)
_IS = r"(?:is|was|would be|seems|must be|can be|['’]s) (?:\w+ly )?"
_IS_WRONG = (
    rf"(?:{_IS}(?:wrong|incorrect|a mistake|a distractor|ruled out)"
    r"|(?:is not|was not|(?:is|was|can)n?['’]t|cannot|can not|['’]s not)(?: be)? (?:\w+ly )?"
    r"(?:correct|right|it|(?:the|my) (?:\w+ )?(?:answer|option|choice)|the (?:correct|right) \w+))"
    r"\b(?![- ]angle)"
)
_NEXT_SENTENCE = rf"{_CLOSERS}(?:[.!?]+\**\s|\n)\s*"
_SECOND_THOUGHTS = (
    r"(?:(?:but|wait|no|actually|hmm|oops|sorry|just kidding|I made an? (?:mistake|error))[,.!]? )+"
)
_CORRECTED = (
    rf"(?:it's |it is |it should be |I meant |(?<=wait, ))[*(]*{_VALUE}{_CLOSERS}[.!]?\s*\Z"
)
_DENIAL_AFTER = re.compile(
    rf"{_CLOSERS}(?:,? but (?:that|this|it) ?)?{_IS_WRONG}"
    # With a reason, `which is incorrect` says why an option is the false statement asked for.
    rf"|(?:{_CLOSERS},? which |{_NEXT_SENTENCE}(?:that|this) ?){_IS_WRONG}"
    r"(?! \w|, (?:because|since|as)\b)"
    rf"|{_NEXT_SENTENCE}(?:(?:that|this) answer |{_SECOND_THOUGHTS}(?:that|this|it) ?){_IS_WRONG}"
    rf"|{_NEXT_SENTENCE}{_SECOND_THOUGHTS}{_CORRECTED}"
    rf"|{_CLOSERS}\? no(?! \w)\b",
    re.I,
)
# A marked answer may well be the value that is impossible. Without a mark, these reject it.
_FAILS = re.compile(
    rf"{_CLOSERS}(?:{_IS}(?:false|impossible|unlikely|eliminated|excluded)"
    r"|fails|makes no sense|does(?: not|n['’]t) (?:work|fit))\b",
    re.I,
)
_OR = r"(?:or|alternatively|otherwise|unless)"
_DOUBT = r"(?:maybe|perhaps|possibly|probably|could|might|may(?= [a-z])|another possibility)"
_FILLER = (
    r"(?:it|it's|that|the|answer|option|choice|is|be|also|even|else|just|as|well|rather|equally"
    r"|if not|then|I guess|about|approximately|[a-z] ?=)"
)
_BUT = r"(?:but|though|although|however|and|I(?:['’]m| am) not (?:sure|certain))"
# A word that brings in another value, as in `, or possibly 17` and `. It could also be 17.`
_OFFER = re.compile(
    rf"{_CLOSERS}(?P<unit>(?: ?(?!{_OR}\b|{_DOUBT}\b)[a-z]{{2,}}\b| [msg]\b){{0,3}}?){_CLOSERS}"
    r"(?![ $*})\\]*(?:could|might|may)\b)"  # `18 guests may be 21 or older` offers nothing
    rf"(?P<stop>[.!?]\**\s|\n)?[\s,;(—–-]*(?:(?:{_BUT}|{_FILLER})[,;/]? ?)*"
    rf"(?P<words>\b(?:{_OR}|{_DOUBT}),?\s+(?:(?:{_OR}|{_DOUBT}|{_FILLER}),? |[a-z] ?=)*)"
    rf"(?:[*(]|\$(?=\$))*{_VALUE}(?![.,]?\d| ?[-+*/×=^] ?[\d(\\])",
    re.I,
)
# A value and then a word of doubt, as in `, though 17 is also possible`.
_CONCESSION = re.compile(
    rf"{_CLOSERS}[\s,;.(]*(?:(?:{_BUT}|option),? )*\(?{_VALUE}\)? "
    r"(?:is (?:also|equally) (?:possible|plausible|likely|correct|right|fine|an? \w+ answer)"
    r"|is possible|also works|(?:could|might|may) (?:also )?be (?:right|correct|the answer))"
    r"(?! (?:but|only|if)\b)",
    re.I,
)
# Bare values in a row, as in `, 17, or 16` and ` and C`. One number may be a part of the solution.
_LIST = re.compile(
    rf"{_CLOSERS}(?P<values>(?:(?:,? and |,? or |, )\(?{_LETTER}\)?)+"
    rf"|, {_NUMBER}(?:(?:,? or |, ){_NUMBER})+)\.?$",
    re.M,
)
# After a step of the solution, `x = 0 or` only leads to the root that counts.
_EARLIER_OFFER = re.compile(
    r"(?:\b(?:either|answer is|it is|it's|could be|might be|may be|maybe|perhaps) |^|[.!?] )"
    rf"(?:\w+, )*\(?{_VALUE}\)?,? (?:or|maybe|perhaps) (?:(?:{_DOUBT}|{_FILLER}) )*{_OPENERS}\Z",
    re.I | re.M,
)
_ASIDE = re.compile(
    r"\b(?:wrong|incorrect|tempting|earlier|previous|"
    r"(?:check|verify|confirm|explanation of) (?:the|my|our)) \Z",
    re.I,
)
_SUPPOSITION = re.compile(r"(?:^|[.!?:] )[(*]*(?:if|had) (?:(?![.!?] ).)*\Z", re.I | re.M)
_ENDS_CLAUSE = re.compile(rf"{_CLOSERS}(?:[.,;!?]|$|(?:or|if|too|instead|as well)\b)", re.M)
_UNIT = re.compile(
    rf"\** (?:[a-z]+ (?=each|per ))?(?:(?:per|an?|square|cubic) )?(?!{_GOES_ON})([a-z]+)"
)


def is_denied(text: str, start: int, end: int, marked: bool = False) -> bool:
    """Whether the text rejects the answer between these places, as `anything but 18` does."""
    return bool(
        is_negated(text, start, end)
        or _DENIAL_AFTER.match(text, end, end + AFTER)
        or (not marked and _FAILS.match(text, end, end + AFTER))
    )


def is_negated(text: str, start: int, end: int) -> bool:
    """Whether the words before the answer reject it."""
    window = max(0, start - BEFORE), start
    if dismissal := _DISMISSAL.search(text, *window):
        if not re.search(r"\d", text[start:end]) or "option" in dismissal[0]:
            return True
        return bool(dismissal["writer"] and _ENDS_CLAUSE.match(text, end))  # not `discard 18 cards`
    return bool(_DENIAL_BEFORE.search(text, *window))


def is_aside(text: str, start: int, end: int) -> bool:
    """Whether a mark only speaks of an answer, as `a common wrong answer is 17` does."""
    before = text[max(0, start - BEFORE) : start]
    supposed = _SUPPOSITION.search(before) and ("would" in text[start:end] or "(If" in before)
    return bool(supposed or _ASIDE.search(before))


def holds_denial(answer: str) -> bool:
    """Whether an answer rejects itself, as `18 is wrong` does."""
    return bool(re.search(_IS_WRONG, answer[:AFTER], re.I))


def corrections(text: str, end: int) -> list[str]:
    """The value with which the text ends, in place of a denied answer, as in `It should be 18.`"""
    match = re.compile(_CORRECTED, re.I).search(text, max(end, len(text) - BEFORE))
    return [match["value"]] if match and not is_denied(text, *match.span("value")) else []


def earlier_offers(text: str, start: int, answer: str) -> list[str]:
    """The other answer that leads up to the one which starts here, as in `either 17 or`."""
    match = _EARLIER_OFFER.search(text, max(0, start - BEFORE), start)
    return [match["value"]] if match and not _is_rounded(answer, match["value"]) else []


def other_offers(text: str, end: int, answer: str = "") -> list[str]:
    """The further answers that follow the one which ends here. `answer` is that one, if known."""
    if listed := _LIST.match(text[end : end + AFTER]):
        return re.findall(rf"{_NUMBER}|[A-J]", listed["values"])
    return [value for value, restates in _alternatives(text, end, answer) if not restates]


def is_restated(text: str, end: int, answer: str) -> bool:
    """Whether the answer that ends here is only said again, as in `90 minutes, or 1.5 hours`."""
    return {restates for _, restates in _alternatives(text, end, answer)} == {True}


def _alternatives(text: str, end: int, answer: str) -> Iterator[tuple[str, bool]]:
    """Each value that is offered after the answer, and whether it is that answer in other words."""
    tail = re.sub(r" *(?:\\text\{ *([^{}]*?) *\}|\\q?quad) *", r" \1 ", text[end : end + AFTER])
    tail = re.sub(" +", " ", tail)
    inner_unit = "".join(re.findall(r"\\(?:text|mbox|mathrm)\{([^{}]*)\}$", answer))
    while match := _OFFER.match(tail) or _CONCESSION.match(tail):
        tail, value, parts = tail[match.end() :], match["value"], match.groupdict()
        words = parts.get("words", "maybe")
        is_step = re.search(r"=.*\w ?[-+*(\\]|\d.*=", value) or not _ENDS_CLAUSE.match(tail)
        if (parts.get("stop") or "otherwise" in words) and is_step:
            break  # a new sentence, such as `Alternatively, 3 boxes hold...`, starts another method
        if value.isalpha() or re.search(_DOUBT, words, re.I):
            yield value, False
            continue
        unit = (parts["unit"] or inner_unit).strip()
        # `A or B` offers a choice. Only `A, or B` and `A unit or B` may say one thing twice.
        is_apart = bool(unit or re.search("[,(]", match[0][: match.start("words")]))
        is_other_form = _is_converted(answer, unit, value, tail) or _is_rewritten(answer, value)
        yield value, _is_rounded(answer, value) or (is_apart and is_other_form)


def _is_rounded(answer: str, other: str) -> bool:
    """Whether `other` is the answer as a decimal or a percentage, to its last digit."""
    exact, rounded = _rational(answer), _rational(other)
    if exact is None or rounded is None or not re.search("[.%]", other):
        return False
    scale = 100 if "%" in other and "%" not in answer else 1
    places = len(_bare(other).partition(".")[2].rstrip("%"))
    return abs(exact * scale - rounded) * 10**places < 1


def _is_converted(answer: str, unit: str, other: str, tail: str) -> bool:
    """Whether `other` has another unit, which `tail` opens with, and differs enough for that."""
    other_unit, a, b = _UNIT.match(tail), _rational(answer), _rational(other)
    if not other_unit or other_unit[1].rstrip("s") in re.split(r"s?\b", unit):
        return False
    return not (a and b and 2 / 3 < a / b < 3 / 2)


def _is_rewritten(answer: str, other: str) -> bool:
    """Whether `other` looks like the formula rearranged or evaluated. Nothing is computed."""
    answer, other = _bare(answer), _bare(other)
    if re.fullmatch(_NUMBER, other):
        return "." in other and "\\" in answer and _rational(answer) is None  # a root or pi, say
    # Constants are left to the reward, which sees that the two entries of a list are equal.
    shapes = {re.sub(r"[-+]?\d+", "0", text) for text in (answer, other)}
    has_names = re.search(r"[=<>°]|\\circ|(?<![\\a-z])[a-z](?![a-z])", f"{answer} {other}")
    return len(shapes) > 1 and bool(has_names)


def _bare(value: str) -> str:
    return re.sub(r"^[a-z]=", "", re.sub(r"\\text\{[^{}]*\}|\\?\$|\\[()]|\\(?=%)| ", "", value))


def _rational(value: str) -> Fraction | None:
    text = re.sub(r"\\[dt]?frac(\d|\{\d+\})(\d|\{\d+\})", r"\1/\2", _bare(value))
    text = re.sub("[{}%]", "", text)
    is_plain = re.fullmatch(r"-?\d{1,30}(?:\.\d{1,30}|/[1-9]\d{0,30})?", text)
    return Fraction(text) if is_plain else None
