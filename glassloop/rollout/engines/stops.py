"""Finds stop texts in a growing response, without decoding every token."""

from collections.abc import Sequence
from functools import partial
from typing import Any


class StopTexts:
    """Few tokens can complete a stop text, so the response is decoded only after one of those."""

    def __init__(self, texts: Sequence[str], tokenizer: Any) -> None:
        self._texts = texts
        self._decode = partial(tokenizer.batch_decode, clean_up_tokenization_spaces=False)
        # A token holds at least one byte, so a stop text spans at most this many tokens.
        self._reach = max(len(text.encode()) for text in texts) + 1
        endings = tuple(text[start:] for text in texts for start in range(len(text)))
        any_wide = not all(text.isascii() for text in texts)
        tokens = range(len(tokenizer))
        # Some tokenizers drop a text's first space, so each token is also decoded after a copy.
        once, twice = (self._decode([[token] * n for token in tokens]) for n in (1, 2))
        self.closers = frozenset(
            token
            for token in tokens
            for piece in (once[token], twice[token][len(once[token]) :])
            if piece.startswith(endings)
            or any(text in piece for text in texts)
            or (any_wide and "\ufffd" in piece)  # part of a character
        )

    def completed_by(self, ids: list[int]) -> bool:
        """Whether the last of these tokens completes a stop text."""
        if ids[-1] not in self.closers:
            return False
        (tail,) = self._decode([ids[-self._reach :]])
        return any(text in tail for text in self._texts)
