"""Makes text from users and models safe to print, to save or to show to a model."""

import json
import re
from typing import Any

# Control characters other than tab and newline, lone surrogates, and text direction overrides.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escape every character that a terminal would act on instead of showing it."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def as_text(value: Any) -> str:
    """Convert a value to text that UTF-8 can encode, by escaping any lone surrogates."""
    return str(value).encode(errors="backslashreplace").decode()


def text_or_json(value: Any) -> str:
    own = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return as_text(own)


def shortened(output: str, most: int) -> str:
    """Cut a program's output to `most` characters. The middle goes, since errors come last."""
    half = (most - 5) // 2
    return output if len(output) <= most else f"{output[:half]} ... {output[-half:]}"
