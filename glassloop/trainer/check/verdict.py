"""What a check returns."""

from typing import NamedTuple


class Verdict(NamedTuple):
    ok: bool
    detail: str  # what was measured, in whole sentences
