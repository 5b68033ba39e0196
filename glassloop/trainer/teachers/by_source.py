"""Several teachers in one run. The source of a sample's row decides which one teaches it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from glassloop.rollout.engines.base import Generator
from glassloop.trainer.teachers.base import Teacher
from glassloop.trajectory import Group, Problem, Sample


class TeachersBySource(Teacher):
    """`names` gives each source's teacher. Its key None stands for all other sources."""

    def __init__(self, teachers: Mapping[str, Teacher], names: Mapping[str | None, str]) -> None:
        self._teachers, self._names = teachers, names

    def prefetch(self, group: Group) -> None:
        self._teachers[self._name(group.problem)].prefetch(group)

    def prepare(self, groups: Sequence[Group]) -> None:
        for group in groups:
            for trajectory in group.trajectories:
                trajectory.teacher_name = self._name(group.problem)
        for name, teacher in self._teachers.items():
            teacher.prepare([group for group in groups if self._name(group.problem) == name])

    def teacher_for(self, sample: Sample) -> Teacher | None:
        return self._teachers[str(sample.trajectory.teacher_name)]

    def entropies(self, samples: Sequence[Sample]) -> dict[Sample, np.ndarray]:
        found: dict[Sample, np.ndarray] = {}
        for teacher in self._teachers.values():
            found |= teacher.entropies([s for s in samples if self.teacher_for(s) is teacher])
        return found

    def after_step(self, student: Any, updated: bool) -> None:
        for teacher in self._teachers.values():
            teacher.after_step(student, updated)

    def engines(self, problems: Mapping[str, Problem]) -> Iterator[tuple[Generator, list[str]]]:
        for name, teacher in self._teachers.items():
            if own := {key: p for key, p in problems.items() if self._name(p) == name}:
                yield from teacher.engines(own)

    def _name(self, problem: Problem) -> str:
        return self._names[problem.source if problem.source in self._names else None]
