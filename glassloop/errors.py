"""The errors that the user can fix, and helpers that write their messages."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in a config, a file or a command. Its message names the cause and the fix."""


@dataclass(eq=False)
class LineError(UserError):
    """A mistake on one line of a file."""

    path: object
    line: int
    cause: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}: {self.cause}"


class Halt(UserError):
    """Ends a run with a checkpoint. Every rank raises it, and never during a step's updates."""


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the nearest choice, with a leading space; empty if none is near."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def refuse_newer(path: object, version: float, known: int) -> None:
    if version > known:
        raise UserError(f"{path} was written by a newer glassloop. Upgrade to read it.")
