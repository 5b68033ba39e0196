"""The worst step that a config allows, phase by phase."""

import shutil

import numpy as np

from glassloop.rollout.engines.base import Completion
from glassloop.trainer.check.trial import Trial
from glassloop.trajectory import Group, Hint


class WorstStep:
    """Every prompt is as long as the longest, and every response runs to its limit.

    Take it after an update, since AdamW allocates its moments in the first one.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial, self._config, task = trial, trial.config, trial.task
        rollout = self._config.rollout
        self._response = min(rollout.response_limit(), task.max_len - task.train.longest)
        # An environment may lengthen the prompt, as far as the engine's context goes.
        self._prompt = task.max_len - self._response if rollout.has_turns else task.train.longest
        self._groups: list[Group] = []

    def sample(self) -> str:
        rollout = self._config.rollout
        groups = self._trial.sample(self._prompts(rollout.spare_groups), self._lengths())
        self._groups = groups[: rollout.prompts_per_step]
        return (
            f"It sampled {len(groups)} x {rollout.samples_per_prompt} responses of "
            f"{self._response:,} tokens, to prompts of {self._prompt:,}."
        )

    def sample_from_teacher(self) -> str:
        assert self._trial.teacher
        self._trial.sleep()
        for engine, _ in self._trial.teacher.engines({p.source: p for p in self._trial.problems}):
            self._trial.sample(self._prompts(), self._lengths(), engine)
        return "The teacher wrote the responses of an off-policy step."

    def update(self) -> str:
        groups = [*self._groups, *self._full_micro_batches()]
        if self._trial.teacher and self._trial.teacher.uses_hints:
            room = (self._trial.task.chat.context or np.inf) - self._response
            hint = self._trial.prompt(int(min(self._config.teacher.max_prompt_tokens, room)))
            for trajectory in self._groups[0].trajectories:
                trajectory.hint = Hint(hint, True, False)
        self._trial.sleep()
        self._trial.update(groups)
        return "It trained on a step of those."

    def sync(self) -> str:
        self._trial.sync()
        return "The engine took the new weights."

    def save(self) -> str:
        folder = self._trial.save()
        size = sum(path.stat().st_size for path in folder.rglob("*"))
        self._trial.cluster.gather(None)
        shutil.rmtree(folder, ignore_errors=True)
        return f"It wrote a checkpoint of {size / 2**30:.1f} GiB, and removed it."

    def _prompts(self, spare: int = 0) -> list[np.ndarray]:
        """Each starts with other tokens, so that the engine can share no keys between groups."""
        prompt, count = self._trial.prompt(self._prompt), self._config.rollout.prompts_per_step
        rng, width = np.random.default_rng(0), len(self._trial.task.chat.tokenizer)
        return [np.append(rng.integers(width), prompt[1:]) for _ in range(count + spare)]

    def _lengths(self) -> list[int]:
        return [self._response] * self._config.rollout.samples_per_prompt

    def _full_micro_batches(self) -> list[Group]:
        """Shorter samples can fill a micro-batch better than the longest, so each rank gets one."""
        rollout, ranks = self._config.rollout, self._trial.cluster.size
        samples = -(-rollout.prompts_per_step // ranks) * rollout.samples_per_prompt
        room = min(self._config.train.micro_batch_tokens, samples * self._response)
        count = -(-room // self._response)
        ids = self._groups[0].trajectories[0].response_ids[: room // count].tolist()
        completions = [Completion("", ids, [0.0] * len(ids), "stop")] * count
        return [self._trial.group(self._trial.prompt(1), completions) for _ in range(ranks)]
