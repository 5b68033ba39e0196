"""Text from users and models, made safe to show on a terminal."""

import re

# Control characters other than tab and newline, lone surrogates, and the overrides of direction.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with every character that a terminal would act on written as its escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
