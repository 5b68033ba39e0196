"""The errors that are the user's to fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in a config, a file or a command. Its message names the cause and the fix."""


class Halt(UserError):
    """Raised on every rank while the weights are those of a whole step, which is then saved."""


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the nearest choice, with a leading space; empty if none is near."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def refuse_newer(path: object, version: float, known: int) -> None:
    if version > known:
        raise UserError(f"{path} was written by a newer glassloop. Upgrade to read it.")
