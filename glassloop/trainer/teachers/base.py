"""What the loop asks of a teacher."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from glassloop.rollout.engines.base import Generator
from glassloop.trainer.divergence import Opinion
from glassloop.trainer.model.packing import Sample, Work
from glassloop.trajectory import Group


class Teacher:
    """Every rank makes the same calls."""

    works_ahead = False  # whether it can judge a group while others are being sampled

    def look_ahead(self, group: Group) -> Callable[[], None]:
        """Start on this rank's group. The result waits, and sets each trajectory's `opinion`."""
        raise NotImplementedError

    def attending(self, samples: Sequence[Sample]) -> AbstractContextManager[None]:
        """Opinions on these samples can be had inside the block."""
        raise NotImplementedError

    def opinion(self, samples: list[Sample]) -> Opinion:
        """On the response tokens of one micro-batch, in order."""
        raise NotImplementedError

    def writing(self) -> AbstractContextManager[Generator]:
        """The teacher as an engine, for completions of its own."""
        raise NotImplementedError

    def flops(self, work: Work) -> int:
        """What a forward pass costs the trainer's devices."""
        return 0


def as_seen(sample: Sample, width: int) -> Sample:
    """After its hint, if it has one, and with 0 for each padding id that the teacher lacks."""
    prompt = sample.prompt_ids if sample.hint_ids is None else sample.hint_ids
    prompt, response = (np.where(ids < width, ids, 0) for ids in (prompt, sample.response_ids))
    return replace(sample, prompt_ids=prompt, response_ids=response)
