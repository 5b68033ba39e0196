"""Keeps API keys, tokens and passwords out of what is saved or shown."""

import os
import re
from collections.abc import Iterator
from typing import Any

_VARIABLE = re.compile(r"(KEY|TOKEN|PASSWORD|SECRET)$", re.IGNORECASE)
_SETTING = re.compile(
    r"(^|[_-])(api_?key|(access|secret)_key|secret|password|(hf|auth|access|api)_token)$"
    r"|^(token|authorization)$",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"(?<=://)[^/\s@]+@")
SHORTEST = 8  # a shorter secret is not masked, since it would also match ordinary text


def redact(text: str) -> str:
    """Mask the values of environment variables such as HF_TOKEN, and the login in any URL."""
    for name, value in os.environ.items():
        if len(value) >= SHORTEST and _VARIABLE.search(name):
            text = text.replace(value, f"${name}")
    return _LOGIN.sub("***@", text)


def secret_settings(tree: Any, key: str = "") -> Iterator[str]:
    """Yield the dotted keys whose names suggest a secret, or that hold a URL with a login."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            inner = f"{key}.{name}" if key else str(name)
            if value and isinstance(value, str) and _SETTING.search(str(name)):
                yield inner
            yield from secret_settings(value, inner)
    elif isinstance(tree, list):
        for value in tree:
            yield from secret_settings(value, key)
    elif isinstance(tree, str) and re.match(r"\w+://[^/\s@]+@", tree):
        yield key
