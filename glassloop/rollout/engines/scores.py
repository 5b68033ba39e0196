"""A server's log-probs of given tokens: as arrays from `glassloop serve`, or as vLLM's JSON."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

SCORES_PATH = "/v1/glassloop/scores"  # vLLM's key guards all that is under /v1.


class TopK(NamedTuple):
    """A model's log-probs at each token of a response."""

    logprobs: np.ndarray  # [tokens], for the response's own tokens
    top_ids: np.ndarray  # [tokens, k], likeliest first
    top_logprobs: np.ndarray


def encode_scores(scores: Sequence[TopK]) -> bytes:
    """The number of samples, and then each one's arrays, all in NumPy's .npy format."""
    file = io.BytesIO()
    for array in [np.array(len(scores)), *(array for top in scores for array in top)]:
        np.save(file, array)
    return file.getvalue()


def decode_scores(content: bytes) -> list[TopK]:
    file = io.BytesIO(content)
    read = np.lib.format.read_array
    return [TopK(read(file), read(file), read(file)) for _ in range(int(read(file)))]


class _Entry(msgspec.Struct, gc=False):
    logprob: float
    rank: int


class _Choice(msgspec.Struct):
    index: int
    prompt_logprobs: list[msgspec.Raw]  # Only the response's positions are parsed.


class _Completions(msgspec.Struct):
    choices: list[_Choice]


_POSITION = msgspec.json.Decoder(dict[int, _Entry])


def read_prompt_logprobs(
    content: bytes, samples: Sequence[tuple[list[int], int]], k: int
) -> list[TopK]:
    """Read an answer of /v1/completions, for the last `count` tokens of each (ids, count)."""
    choices = sorted(msgspec.json.decode(content, type=_Completions).choices, key=lambda c: c.index)
    return [
        _top_k(choice.prompt_logprobs[len(ids) - count :], ids[len(ids) - count :], k)
        for choice, (ids, count) in zip(choices, samples, strict=True)
    ]


def _top_k(positions: list[msgspec.Raw], ids: list[int], k: int) -> TopK:
    """Each position holds the top k tokens and the response's own token, in no fixed order."""
    own: list[float] = []
    tokens: list[int] = []
    entries: list[_Entry] = []
    for position, token in zip(map(_POSITION.decode, positions), ids, strict=True):
        own.append(position[token].logprob)
        if len(position) > k:
            del position[token]
        tokens += position
        entries += position.values()
    shape = len(ids), k
    order = np.array([entry.rank for entry in entries]).reshape(shape).argsort(1, kind="stable")
    logprobs = np.array([entry.logprob for entry in entries], np.float32).reshape(shape)
    top_ids = np.array(tokens, np.int32).reshape(shape)
    ranked = (np.take_along_axis(values, order, 1) for values in (top_ids, logprobs))
    return TopK(np.array(own, np.float32), *ranked)
