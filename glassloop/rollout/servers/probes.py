"""A few tokens that the trainer and a server both score, to show that they hold the same weights.

A batch cannot show that, since older weights may have sampled every one of its tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glassloop.trajectory import Group

TOKENS = 48  # A step compares up to this many, in at most SAMPLES responses.
SAMPLES = 4
CONTEXT = 192  # Of a longer prompt, only the last so many tokens are read.


class Probe(NamedTuple):
    prompt_ids: np.ndarray
    response_ids: np.ndarray  # the tokens that are scored


# A server scores this before it takes any weights, and so tells which model it was started with.
FINGERPRINT = Probe(np.arange(1, 3), np.arange(3, 19))


def probes_from(groups: Sequence[Group]) -> list[Probe]:
    """The start of some responses to the step's shortest prompt."""
    samples = [(g.prompt_of(t), t) for g in groups for t in g.trajectories if t.loss_mask.any()]
    probes, left = [], TOKENS
    for prompt, trajectory in sorted(samples, key=lambda sample: len(sample[0]))[:SAMPLES]:
        first_turn = int(np.cumprod(trajectory.loss_mask[:left]).sum())
        if first_turn:
            probes.append(Probe(prompt[-CONTEXT:], trajectory.response_ids[:first_turn]))
            left -= first_turn
    return probes


def request_body(probes: Sequence[Probe]) -> dict[str, object]:
    """What `SCORES_PATH` takes to score them."""
    ids = [np.concatenate(probe).tolist() for probe in probes]
    return {"prompt": ids, "counts": [len(probe.response_ids) for probe in probes], "k": 0}
