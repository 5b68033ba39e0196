"""A run that has been started to be checked: it samples and updates without rewards or reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from glassloop.clock import Clock
from glassloop.rollout.engines.base import Completion, Engine, Generator, Request, Sampling
from glassloop.rollout.task import Task
from glassloop.trainer.checkpoint.state import State
from glassloop.trainer.checkpoint.store import save_checkpoint
from glassloop.trainer.update import Updater
from glassloop.trajectory import Group, Hint, Trajectory


class Verdict(NamedTuple):
    ok: bool
    detail: str  # what was measured, in whole sentences


@dataclass
class Trial:
    task: Task
    folder: Path
    engine: Engine
    updater: Updater

    def __post_init__(self) -> None:
        self.policy, self.teacher = self.updater.policy, self.updater.teacher
        self.config, self.cluster = self.policy.config, self.policy.cluster
        team = self.config.rollout.tensor_parallel
        self.engines, self._engine = self.cluster.size // team, self.cluster.rank // team
        self._seeds = count()
        # The groups take turns among the sources, so that each source's teacher is tried.
        self.problems = list(self.task.train.first_of_each_source())
        self._next_problem = cycle(self.problems).__next__
        if self.updater.estimator:  # It would find no rewards here, but its pass still runs.
            self.updater.estimator = lambda groups: [
                t.advantage for group in groups for t in group.trajectories
            ]

    def prompt(self, length: int) -> np.ndarray:
        """The data's first prompt, cut or repeated to this length."""
        return np.resize(self.task.train[0].ids, length)

    def request(self, prompt: np.ndarray, tokens: int) -> Request:
        """Nothing stops it before its limit."""
        seed, sampling = next(self._seeds), Sampling(tokens, self.config.rollout.temperature)
        return Request(f"trial-{seed}", prompt.tolist(), sampling, seed)

    def sample(
        self, prompts: Sequence[np.ndarray], lengths: Sequence[int], writer: Generator | None = None
    ) -> list[Group]:
        """A group for each prompt, with a response of each length. The engines take turns."""
        engine = writer or self.engine
        groups = [[self.request(prompt, length) for length in lengths] for prompt in prompts]
        mine = [request for group in groups[self._engine :: self.engines] for request in group]
        for request in mine:
            engine.submit(request)
        done: dict[str, Completion] = {}
        while len(done) < len(mine):
            done |= {completion.id: completion for completion in engine.poll()}
        for share in self.cluster.gather(done):
            done = done | share
        return [
            self.group(prompt, [done[request.id] for request in requests])
            for prompt, requests in zip(prompts, groups, strict=True)
        ]

    def group(self, prompt: np.ndarray, completions: Sequence[Completion]) -> Group:
        """Every response has an advantage and counts for SFT, so none skips the backward pass."""
        hint = Hint(prompt[::-1], True, False)  # Only a teacher that uses hints reads it.
        trajectories = [
            Trajectory(
                repetition_id=number,
                response="",
                response_ids=np.array(completion.token_ids, np.int32),
                rollout_logprobs=np.array(completion.logprobs, np.float32),
                loss_mask=np.ones(len(completion.token_ids), bool),
                finish_reason="stop",
                policy_version=0,
                advantage=(-1.0) ** number,
                hint=hint,
                from_data=True,
            )
            for number, completion in enumerate(completions)
        ]
        return Group(f"group-{next(self._seeds)}", self._next_problem(), prompt, trajectories)

    def update(self, groups: Sequence[Group]) -> None:
        hints = [(t, t.hint) for group in groups for t in group.trajectories]
        if self.teacher:
            self.teacher.prepare(groups)
        for trajectory, hint in hints:  # The trial's own hints replace any that the teacher wrote.
            trajectory.tokens, trajectory.hint = {}, hint
        self.updater.update(groups, 1, Clock(self.cluster))
        if self.teacher:
            self.teacher.after_step(self.policy.model, updated=True)

    def save(self) -> Path:
        """Write the run's only checkpoint, and return its folder."""
        state = State(1, 0, self.cluster.size, self.config.train.zero_stage)
        save_checkpoint(self.policy, self.teacher, state, self.folder)
        return next((self.folder / "checkpoints").glob("step_*"))

    def sleep(self) -> None:
        if self.config.rollout.sleep:
            self.engine.sleep()

    def sync(self) -> None:
        if self.config.rollout.sync_weights:
            self.engine.sync(self.policy.model, self.policy.weights())
