"""A run that has been started to be checked: it samples and updates without rewards or reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from glassloop.clock import Clock
from glassloop.rollout.engines.base import Completion, Generator, Request, Sampling
from glassloop.trainer.checkpoint.state import State
from glassloop.trainer.checkpoint.store import save_checkpoint
from glassloop.trainer.model.policy import Policy
from glassloop.trainer.setup import Run
from glassloop.trainer.update import update
from glassloop.trajectory import Group, Hint, Trajectory


@dataclass
class Trial:
    run: Run
    policy: Policy

    def __post_init__(self) -> None:
        team = self.run.config.rollout.tensor_parallel
        self.engines, self._engine = self.run.cluster.size // team, self.run.cluster.rank // team
        self._seeds = count()

    def prompt(self, length: int) -> np.ndarray:
        """The data's first prompt, cut or repeated to this length."""
        return np.resize(self.run.inputs.train[0].ids, length)

    def request(self, prompt: np.ndarray, tokens: int) -> Request:
        """Nothing stops it before its limit."""
        seed, sampling = next(self._seeds), Sampling(tokens, self.run.config.rollout.temperature)
        return Request(f"trial-{seed}", prompt.tolist(), sampling, seed)

    def sample(
        self, prompts: Sequence[np.ndarray], lengths: Sequence[int], writer: Generator | None = None
    ) -> list[Group]:
        """A group for each prompt, with a response of each length. The engines take turns."""
        engine = writer or self.run.engine
        groups = [[self.request(prompt, length) for length in lengths] for prompt in prompts]
        mine = [request for group in groups[self._engine :: self.engines] for request in group]
        for request in mine:
            engine.submit(request)
        done: dict[str, Completion] = {}
        while len(done) < len(mine):
            done |= {completion.id: completion for completion in engine.poll()}
        for share in self.run.cluster.gather(done):
            done = done | share
        return [
            self.group(prompt, [done[request.id] for request in requests])
            for prompt, requests in zip(prompts, groups, strict=True)
        ]

    def group(self, prompt: np.ndarray, completions: Sequence[Completion]) -> Group:
        """Every response has an advantage, so that none skips the backward pass."""
        hint = Hint(prompt[::-1], True, False) if self.run.config.teacher.self_distill else None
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
            )
            for number, completion in enumerate(completions)
        ]
        name = f"group-{next(self._seeds)}"
        return Group(name, self.run.inputs.train[0].problem, prompt, trajectories)

    def update(self, groups: Sequence[Group]) -> None:
        for trajectory in (t for group in groups for t in group.trajectories):
            trajectory.tokens = {}
        update(self.policy, groups, 1, Clock(self.run.cluster))

    def save(self) -> Path:
        """Write the run's only checkpoint, and return its folder."""
        run = self.run
        state = State(1, 0, run.cluster.size, run.config.train.zero_stage)
        save_checkpoint(self.policy, run.inputs.chat.tokenizer, state, run.folder)
        return next((run.folder / "checkpoints").glob("step_*"))

    def sleep(self) -> None:
        if self.run.config.rollout.sleep:
            self.run.engine.sleep()

    def sync(self) -> None:
        if self.run.config.rollout.sync_weights:
            self.run.engine.sync(self.policy.model, self.policy.weights())
