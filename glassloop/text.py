"""Text from users and models, made safe for a terminal, a file or a model."""

import json
import re
from typing import Any

# Control characters other than tab and newline, lone surrogates, and the overrides of direction.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with every character that a terminal would act on written as its escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def as_text(value: Any) -> str:
    """Text that any file can hold: lone surrogates are written as escapes."""
    return str(value).encode(errors="backslashreplace").decode()


def text_or_json(value: Any) -> str:
    own = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return as_text(own)


def shortened(output: str, most: int) -> str:
    """At most so many characters, for a model to read. Both ends stay: errors come last."""
    half = (most - 5) // 2
    return output if len(output) <= most else f"{output[:half]} ... {output[-half:]}"
