"""Prompts in, graded groups out, on one rank."""

import hashlib
import time
from collections.abc import Mapping
from concurrent.futures import Future

import numpy as np

from glassloop.rollout.codec import Codec, Prompt
from glassloop.rollout.engine import Engine, Request, Sampling
from glassloop.rollout.rewards.grader import Grader
from glassloop.trajectory import Grade, Group, Trajectory


def request_seed(run_seed: int, group_id: str, repetition: int, turn: int = 0) -> int:
    """A stream for each request, whichever rank serves it. The group's id holds the step."""
    digest = hashlib.blake2b(f"{run_seed}/{group_id}/{repetition}/{turn}".encode(), digest_size=7)
    return int.from_bytes(digest.digest())


class Sampler:
    """`sample` starts grading each response as it ends; `collect_grades` waits for the rest."""

    def __init__(self, engine: Engine, codec: Codec, grader: Grader, seed: int) -> None:
        self._engine = engine
        self._codec = codec
        self._grader = grader
        self._seed = seed
        self._grading: list[tuple[Trajectory, Future[Grade]]] = []

    def sample(
        self, prompts: Mapping[str, Prompt], count: int, sampling: Sampling, policy_version: int
    ) -> list[Group]:
        """A group of `count` responses for each prompt, under the group id that is its key."""
        groups = [Group(key, prompt.problem, prompt.ids, []) for key, prompt in prompts.items()]
        running: dict[str, tuple[Group, int]] = {}
        started = time.perf_counter()
        for group in groups:
            for repetition in range(count):
                seed = request_seed(self._seed, group.group_id, repetition)
                name = f"{group.group_id}/{repetition}"
                self._engine.submit(Request(name, group.prompt_ids.tolist(), sampling, seed))
                running[name] = group, repetition

        while running:
            for completion in self._engine.poll():
                group, repetition = running.pop(completion.id)
                trajectory = Trajectory(
                    repetition_id=repetition,
                    response=self._codec.response_text(completion.token_ids),
                    response_ids=np.array(completion.token_ids, np.int32),
                    rollout_logprobs=np.array(completion.logprobs, np.float32),
                    loss_mask=np.ones(len(completion.token_ids), bool),
                    finish_reason=completion.finish_reason,
                    policy_version=policy_version,
                    seconds=time.perf_counter() - started,
                )
                group.trajectories.append(trajectory)
                grade = self._grader.submit(group.problem, trajectory.response)
                self._grading.append((trajectory, grade))

        for group in groups:
            group.trajectories.sort(key=lambda trajectory: trajectory.repetition_id)
        return groups

    def collect_grades(self) -> None:
        for trajectory, grade in self._grading:
            trajectory.grade = grade.result()
        self._grading.clear()
