"""Both forms of a server's scores, against a plain reading of the same values."""

import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from glassloop.rollout.engines.scores import decode_scores, encode_scores, read_prompt_logprobs

WIDTH = 12


@given(st.integers(0, 2**32), st.integers(1, WIDTH), st.lists(st.integers(1, 6), max_size=4))
def test_json_and_arrays_give_the_top_tokens_in_order(seed, k, counts):
    rng, samples, tables, choices = np.random.default_rng(seed), [], [], []
    for index, count in enumerate(counts):
        ids = rng.integers(WIDTH, size=count + rng.integers(1, 4)).tolist()
        table = -rng.exponential(size=(len(ids), WIDTH)).astype(np.float32)
        positions = [None]
        for token, row in zip(ids[1:], table[1:], strict=True):
            order = np.argsort(-row).tolist()
            positions.append(
                {
                    str(i): {
                        "logprob": float(row[i]),
                        "rank": order.index(i) + 1,
                        "decoded_token": '"}',
                    }
                    for i in [token, *order[:k]]
                }
            )
        samples.append((ids, count))
        tables.append(table[-count:])
        choices.insert(0, {"index": index, "prompt_logprobs": positions})
    scores = read_prompt_logprobs(json.dumps({"choices": choices}).encode(), samples, k)
    for found in (scores, decode_scores(encode_scores(scores))):
        for top, table, (ids, count) in zip(found, tables, samples, strict=True):
            assert (top.logprobs == table[range(count), ids[-count:]]).all()
            assert (top.top_ids == np.argsort(-table)[:, :k]).all()
            assert (top.top_logprobs == -np.sort(-table)[:, :k]).all()
