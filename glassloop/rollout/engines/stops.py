"""Finds stop texts in a growing response, without decoding every token."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any


def stop_finder(load_tokenizer: Callable[[], Any]) -> Callable[[tuple[str, ...]], "StopTexts"]:
    """The vocabulary is decoded once, since an agent may ask for other stop texts in each turn."""
    tokenizer = cache(load_tokenizer)
    return lru_cache(256)(lambda texts: StopTexts(texts, tokenizer()))


@lru_cache(2)
def _pieces(tokenizer: Any) -> list[tuple[int, str]]:
    """Some tokenizers drop a text's first space, so each token is also decoded after a copy."""
    tokens = range(len(tokenizer))
    decode = partial(tokenizer.batch_decode, clean_up_tokenization_spaces=False)
    once, twice = (decode([[token] * n for token in tokens]) for n in (1, 2))
    return [(t, piece) for t in tokens for piece in {once[t], twice[t][len(once[t]) :]}]


class StopTexts:
    """Few tokens can complete a stop text, so the response is decoded only after one of those."""

    def __init__(self, texts: Sequence[str], tokenizer: Any) -> None:
        self._texts = texts
        self._decode = partial(tokenizer.batch_decode, clean_up_tokenization_spaces=False)
        # A token holds at least one byte, so a stop text spans at most this many tokens.
        self._reach = max(len(text.encode()) for text in texts) + 1
        endings = tuple(text[start:] for text in texts for start in range(len(text)))
        any_wide = not all(text.isascii() for text in texts)
        self.closers = frozenset(
            token
            for token, piece in _pieces(tokenizer)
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
