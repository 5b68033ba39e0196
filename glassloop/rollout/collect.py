"""Sampling, as the trainer sees it: `next_batch` gives groups, and `update_weights` takes weights.

The `GroupScheduler` spreads the groups over the ranks, plays their episodes and grades them.
`servers/rollout.py` builds on this class, to sample on other devices during the update.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from math import ceil
from typing import Any

from glassloop.advantages import has_signal
from glassloop.clock import Clock
from glassloop.configs.schema import Config
from glassloop.distributed import join_cluster
from glassloop.rollout.curriculum import Curriculum
from glassloop.rollout.engines.base import Engine
from glassloop.rollout.off_policy import (
    NO_VERSION,
    add_demonstration,
    as_off_policy,
    from_data,
    is_on_policy,
)
from glassloop.rollout.order import DataOrder
from glassloop.rollout.scheduler import GroupScheduler, SamplingTeacher, in_engine
from glassloop.rollout.task import Task
from glassloop.trajectory import Group

Weights = Iterable[tuple[str, Any]]


class Rollout:
    def __init__(
        self, config: Config, task: Task, engine: Engine, teacher: SamplingTeacher | None
    ) -> None:
        self._config, self._task, self._engine, self._teacher = config, task, engine, teacher
        self.version = 0  # the training steps that the engine's weights have had
        self.order = DataOrder(len(task.train), config.data.shuffle, config.run.seed)
        self.curriculum = Curriculum(config, task.train, self.order)
        self.scheduler = self._new_scheduler()

    def next_batch(self, step: int, clock: Clock) -> list[Group]:
        """`prompts_per_step` graded groups, and any others that dynamic sampling discarded."""
        config, chat = self._config, self._task.chat
        self._group_ids = (f"{step}-{number}" for number in count())
        # A whole step is on-policy or off-policy. In GRPO, every step is on-policy.
        if is_on_policy(step, config.on_policy_fraction):
            groups = self._on_policy_batch(step, clock)
            self._sleep()
        else:
            self._sleep()
            groups = self._off_policy_batch(clock)
        for group in groups if config.objective.sft_weight else ():
            add_demonstration(group, chat, config.rollout.max_new_tokens)
        self.curriculum.note(groups)
        return groups

    def update_weights(self, model: Any, weights: Weights, version: int, clock: Clock) -> None:
        """Copy the weights into the engine, which also wakes it."""
        if self._config.rollout.sync_weights:
            with clock("sync_weights"), in_engine():
                self._engine.sync(model, weights)
            self.version = version

    def _on_policy_batch(self, step: int, clock: Clock) -> list[Group]:
        settings, spare = self._config.rollout, self._spare_groups(step)
        groups: list[Group] = []
        wanted = needed = settings.prompts_per_step
        # DAPO's dynamic sampling: further rounds replace the groups whose scores are all equal.
        for _ in range(1 + settings.max_refills):
            new = self._take_rows(needed + spare - len(self.scheduler.open))
            groups += self.scheduler.collect(new, needed, self.version, clock)
            useful = sum(map(has_signal, groups))
            if useful >= wanted:
                break
            # This many would fill the gap, if groups stay useful at the rate seen so far.
            needed = min(wanted, ceil((wanted - useful) * len(groups) / max(useful, 1)))
        for group in sorted(groups, key=has_signal, reverse=True)[wanted:]:
            group.discarded = True
        return groups

    def _take_rows(self, number: int) -> dict[str, int]:
        """The data's next rows, by the ids of their groups."""
        return {next(self._group_ids): row for row in self.curriculum.take(number)}

    def _spare_groups(self, step: int) -> int:
        """With partial rollouts, more groups start than a step needs, and the slowest go on later.

        The last step starts none, so that no group is lost for being slow.
        """
        return self._config.rollout.spare_groups if step < self._config.train.steps else 0

    def _off_policy_batch(self, clock: Clock) -> list[Group]:
        """GKD and SFT can learn from responses that the data holds, or that the teacher writes."""
        config, task, teacher = self._config, self._task, self._teacher
        rows = self._take_rows(config.rollout.prompts_per_step)
        if task.completions == "data" or not teacher:
            limit = config.rollout.max_new_tokens
            return [from_data(key, task.train[row], task.chat, limit) for key, row in rows.items()]
        written: dict[str, Group] = {}
        problems = {key: task.train[row].problem for key, row in rows.items()}
        for engine, keys in teacher.engines(problems):
            scheduler = GroupScheduler(config, task, engine, student=False)
            with closing(scheduler):
                groups = scheduler.collect({k: rows[k] for k in keys}, len(keys), NO_VERSION, clock)
            written |= {group.group_id: group for group in groups}
        return [as_off_policy(written[key], task.chat) for key in rows]

    def validation_batch(self, step: int) -> list[Group]:
        """A graded group for each held-out prompt."""
        rows = {f"eval-{step}-{row}": row for row in range(len(self._task.eval))}
        if not rows:
            return []
        with closing(self._new_scheduler(validation=True)) as scheduler:
            groups = scheduler.collect(rows, len(rows), self.version, Clock(join_cluster()))
        for trajectory in (t for group in groups for t in group.trajectories):
            trajectory.reward = trajectory.grade.score  # Length penalties apply only in training.
        return groups

    @contextmanager
    def asleep(self, model: Any, weights: Weights) -> Iterator[None]:
        """Let the engine sleep during the block, and wake it with these weights."""
        self._sleep()
        yield
        if self._config.rollout.sleep:
            self.update_weights(model, weights, self.version, Clock(join_cluster()))

    def stats(self) -> dict[str, Any]:
        limit = self._task.chat.prompt_limit(self._config.rollout.max_new_tokens)
        return {"epoch": self.order.epoch, "prompt_limit": limit}

    def _new_scheduler(self, validation: bool = False) -> GroupScheduler:
        return GroupScheduler(self._config, self._task, self._engine, self._teacher, validation)

    def _sleep(self) -> None:
        """With `rollout.sleep`, the engine gives up its memory until it gets new weights."""
        if self._config.rollout.sleep:
            self._engine.sleep()
