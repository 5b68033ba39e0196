"""What the trainer and the rollout ask of any teacher."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from glassloop.rollout.engines.base import Generator
from glassloop.trainer.divergence import TeacherOutput
from glassloop.trainer.model.packing import Work
from glassloop.trajectory import Group, Problem, Sample


class Teacher:
    """Every rank makes the same calls, except for `prefetch`."""

    uses_hints = False  # whether it sees more than the student's prompt

    def prefetch(self, group: Group) -> None:
        """This rank has finished sampling the group. The teacher may start work on it."""

    def prepare(self, groups: Sequence[Group]) -> None:
        """Get ready to score these groups."""

    def teacher_for(self, sample: Sample) -> "Teacher | None":
        """The teacher whose `output` covers this sample, if any does."""
        return self

    def expect(self, shares: Sequence[Sequence[Sample]]) -> None:
        """In the pass that now begins, each rank asks for the `output` of its share."""

    def output(self, samples: list[Sample]) -> TeacherOutput:
        """The teacher's predictions for the response tokens of one micro-batch, in order."""
        raise NotImplementedError

    def entropies(self, samples: Sequence[Sample]) -> dict[Sample, np.ndarray]:
        """The entropy of its prediction at each response token."""
        raise NotImplementedError

    def after_step(self, student: Any, updated: bool) -> None:
        """Scoring is over. `updated` says whether the student was trained meanwhile."""

    def engines(self, problems: Mapping[str, Problem]) -> Iterator[tuple[Generator, list[str]]]:
        """For writing responses: one engine after another, each with its share of these keys."""
        raise NotImplementedError

    def flops(self, work: Work) -> int:
        """What its forward pass costs the trainer's devices."""
        return 0

    def stats(self) -> dict[str, Any]:
        return {"uses_hints": True} if self.uses_hints else {}

    def save(self, checkpoint: Path) -> None:
        """Write any state that resuming needs."""

    def restore(self, checkpoint: Path) -> None:
        """Read that state back."""


def within_vocabulary(sample: Sample, width: int) -> Sample:
    """The student's head may be padded further than the teacher's. Such ids are replaced by 0."""
    prompt, response = (
        np.where(ids < width, ids, 0) for ids in (sample.prompt_ids, sample.response_ids)
    )
    return replace(sample, prompt_ids=prompt, response_ids=response)
