"""Reads the words around an answer, to see whether they deny it or offer another beside it."""

import re

BEFORE, AFTER = 80, 300  # how many characters around the answer are read

_CLOSERS = r"(?:\\[)\]]|[ \t$*_)\]}`\"'])*"
_OPENERS = r"(?:\\[(\[]|[ $*_(\[`\"']|\\boxed\{)*"
_DENIAL_BEFORE = re.compile(
    r"(?:(?:\bnot|n['’]t|\bcannot|\bnever|\bneither|\bnor|\bexcept"
    r"|\b(?:anything|everything|all) but"
    r"|\b(?:other|rather) than|\binstead of|\b(?:eliminat|exclud|reject|discard|avoid)\w*"
    r"|\b(?:rul|cross)\w+ out|\bdoubt"
    r"|\b(?:wrong|incorrect) to)"
    r"(?: (?:be|equal|to|think|believe|say|choose|pick|select|go with|that|the|final|correct"
    r"|answer|option|choice|it|is|it's))*|≠| !=|\\neq?)" + _OPENERS + r"\Z",
    re.I,
)
_IS_WRONG = (
    r"(?:(?:is|was|would be|seems|must be|can be|['’]s) (?:\w+ly )?"
    r"(?:wrong|incorrect|false|impossible|a mistake|eliminated|excluded|ruled out)"
    r"|(?:is not|was not|(?:is|was|can)n?['’]t|cannot|can not|['’]s not)(?: be)? (?:\w+ly )?"
    r"(?:correct|right|it|(?:the|my) (?:\w+ )?(?:answer|option|choice)))\b(?![- ]angle)"
)
_DENIAL_AFTER = re.compile(
    rf"{_CLOSERS}(?:,? which |,? but (?:that|this|it) ?)?{_IS_WRONG}"
    rf"|{_CLOSERS}[.!?]\s+(?:(?:(?:but|wait|no|actually),? )+(?:that|this|it)"
    rf"|(?:that|this) answer) ?{_IS_WRONG}"
    rf"|{_CLOSERS}\? no\b",
    re.I,
)
_VALUE = (
    r"(?P<value>\$[^$\n]+\$(?!\d)|\\\(.+?\\\)|-?(?:\\[dt]?frac|\\sqrt)(?:\{[^{}]*\})+"
    r"|-?\$?\d+(?:[.,/]\d+)*(?:\\?%)?|(?-i:[A-J])\b(?!['’]))"
)
_DOUBT = r"(?:or|maybe|perhaps|possibly|probably|alternatively|otherwise|unless|could|might|may)"
_FILLER = (
    r"(?:it|it's|that|the|answer|option|choice|is|be|also|even|else|just|well|rather|equally"
    r"|if not|then|[a-z] ?=)"
)
# A word of doubt and then a value, as in `, or possibly 17` and `. It could also be 17.`
_OFFER = re.compile(
    rf"{_CLOSERS}(?P<unit>(?: ?(?!{_DOUBT}\b)[a-z]+\b){{0,3}}?){_CLOSERS}(?P<stop>[.!?]\**\s|\n)?"
    rf"[\s,;(—–-]*(?:(?:but|though|although|however|and|{_FILLER}),? )*"
    rf"{_DOUBT},? (?:(?:{_DOUBT}|{_FILLER}),? |[a-z] ?=)*[*(]*"
    rf"{_VALUE}(?![.,]?\d| ?[-+*/×=^] ?[\d(\\])",
    re.I,
)
# A value and then a word of doubt, as in `, though 17 is also possible`.
_CONCESSION = re.compile(
    rf"{_CLOSERS}[\s,;.(]*(?:(?:but|though|although|however|and|option),? )*\(?{_VALUE}\)? "
    r"(?:is (?:also|equally) (?:possible|plausible|likely|correct|right)|is possible"
    r"|(?:could|might|may) (?:also )?be (?:right|correct|the answer))",
    re.I,
)
# Without a word of doubt, `2^3, or` before an answer only restates it.
_EARLIER_OFFER = re.compile(
    rf"\b(?:either|answer is|could be|might be|may be|maybe|perhaps) \(?{_VALUE}\)?,? or "
    rf"(?:(?:{_DOUBT}|{_FILLER}) )*{_OPENERS}\Z",
    re.I,
)
_ENDS_CLAUSE = re.compile(rf"{_CLOSERS}(?:[.,;!?]|$|(?:or|too|instead|as well)\b)", re.M)
_UNIT = re.compile(r" (?!(?:or|if|too|instead|as|depending)\b)([a-z]+)")


def is_denied(text: str, start: int, end: int) -> bool:
    """Whether the text rejects the answer between these places, as `anything but 18` does."""
    before = _DENIAL_BEFORE.search(text, max(0, start - BEFORE), start)
    return bool(before or _DENIAL_AFTER.match(text, end, end + AFTER))


def holds_denial(answer: str) -> bool:
    """Whether an answer rejects itself, as `18 is wrong` does."""
    return bool(re.search(_IS_WRONG, answer[:AFTER], re.I))


def earlier_offers(text: str, start: int) -> list[str]:
    """The other answer that leads up to the one which starts here, as in `either 17 or`."""
    match = _EARLIER_OFFER.search(text, max(0, start - BEFORE), start)
    return [match["value"]] if match else []


def other_offers(text: str, end: int, unit: str = "") -> list[str]:
    """The further answers that follow the one which ends here. `unit` is that one's, if known."""
    tail, offers = text[end : end + AFTER], []
    while match := _OFFER.match(tail) or _CONCESSION.match(tail):
        tail, parts = tail[match.end() :], match.groupdict()
        if parts.get("stop") and not _ENDS_CLAUSE.match(tail):
            break  # a new sentence, such as `Alternatively, 3 boxes hold...`, starts another method
        # `90 minutes, or 1.5 hours` is one answer in two units.
        own, other = (parts.get("unit") or unit).strip(), _UNIT.match(tail)
        if match["value"].isalpha() or not (own and other and other[1].rstrip("s") not in own):
            offers.append(match["value"])
    return offers
