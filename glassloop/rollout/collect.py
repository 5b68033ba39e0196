"""Which groups a step trains or validates on."""

from contextlib import closing
from itertools import count
from math import ceil
from typing import Any

from glassloop.advantages import has_signal
from glassloop.clock import Clock
from glassloop.distributed import Cluster
from glassloop.rollout.engines.base import Sampling
from glassloop.rollout.envs.loading import is_users_own
from glassloop.rollout.off_policy import as_off_policy, from_data, is_on_policy
from glassloop.rollout.replay_log import ReplayLog
from glassloop.rollout.scheduler import GroupScheduler, Paused
from glassloop.trainer.checkpoint.store import read_rollouts
from glassloop.trainer.setup import Run
from glassloop.trainer.teachers.base import Teacher
from glassloop.trajectory import Grade, Group


class Collector:
    """Training's groups, step after step. With carry-over, some are open between the steps."""

    def __init__(self, run: Run, teacher: Teacher | None) -> None:
        self._run, self._teacher, rollout = run, teacher, run.config.rollout
        self._sampling = Sampling(
            rollout.max_new_tokens,
            rollout.temperature,
            rollout.top_p,
            max(rollout.top_k or 0, 0),
            tuple(rollout.stop),
            run.inputs.chat.stop_ids,
        )
        self._pool = GroupScheduler(run, self._sampling, rollout.samples_per_prompt, teacher)
        self._rows: dict[str, int] = {}  # of the open groups
        if run.inputs.checkpoint:
            self._restore(read_rollouts(run.inputs.checkpoint))

    @property
    def carried(self) -> list[int]:
        """The rows that have been taken from the data's order, but not trained on."""
        return [*self._rows.values(), *self._run.order.returned]

    def unfinished(self) -> dict[str, Paused]:
        return self._pool.paused()

    def groups(self, step: int, clock: Clock) -> list[Group]:
        """`prompts_per_step` groups to train on, and any others that refills left `discarded`."""
        config = self._run.config
        if self._teacher and not is_on_policy(step, config.objective.on_policy_fraction):
            return self._off_policy(self._teacher, step, clock)
        # The last step finishes all that was begun, so that no group is lost for being slow.
        spare = config.rollout.spare_groups if step < config.train.steps else 0
        groups: list[Group] = []
        names = (f"{step}-{number}" for number in count())
        asked = wanted = config.rollout.prompts_per_step
        version = self._run.engine_version(step - 1)
        for _ in range(1 + config.rollout.max_refills):
            rows = self._run.order.take(asked + spare - len(self._rows))
            new = {next(names): row for row in rows}
            prompts = {name: self._run.inputs.train[row] for name, row in new.items()}
            groups += scored(self._run, self._pool.take(prompts, asked, version, clock))
            self._rows = {k: row for k, row in (self._rows | new).items() if k in self._pool.open}
            useful = sum(map(has_signal, groups))
            if useful >= wanted:
                break
            # Enough to fill the gap if groups stay useful at the rate seen so far.
            asked = min(wanted, ceil((wanted - useful) * len(groups) / max(useful, 1)))
        for group in sorted(groups, key=has_signal, reverse=True)[wanted:]:
            group.discarded = True
        return groups

    def close(self) -> None:
        self._pool.close()

    def _restore(self, stored: list[dict[str, Any]]) -> None:
        """Where the settings leave no room for these groups, their rows just start afresh."""
        run, groups = self._run, {}
        if len(stored) > run.config.rollout.spare_groups:
            return
        for group, row in zip(stored, run.order.take(len(stored)), strict=True):
            paused = Paused(group["rank"], group["version"], ReplayLog.from_json(group["parts"]))
            self._rows[group["id"]], groups[group["id"]] = row, (run.inputs.train[row], paused)
        self._pool.restore(groups)

    def _off_policy(self, teacher: Teacher, step: int, clock: Clock) -> list[Group]:
        run = self._run
        rollout, chat = run.config.rollout, run.inputs.chat
        rows = enumerate(run.order.take(rollout.prompts_per_step))
        prompts = {f"{step}-{number}": run.inputs.train[row] for number, row in rows}
        if run.inputs.completions == "data":
            limit = rollout.max_new_tokens
            return [from_data(key, prompt, chat, limit) for key, prompt in prompts.items()]
        if rollout.sleep:
            run.engine.sleep()
        with (
            teacher.writing() as writer,
            closing(
                GroupScheduler(run, self._sampling, rollout.samples_per_prompt, None, writer)
            ) as pool,
        ):
            groups = pool.take(prompts, len(prompts), -1, clock)
        return [as_off_policy(group, chat) for group in groups]


def stored_rollouts(cluster: Cluster, unfinished: dict[str, Paused]) -> list[dict[str, Any]]:
    """Every rank's unfinished groups as JSON, in the order of `Collector.carried`."""
    own = {name: g.transcript.as_json() for name, g in unfinished.items() if g.transcript}
    parts = {name: found for share in cluster.gather(own) for name, found in share.items()}
    return [
        {"id": name, "rank": group.rank, "version": group.first_version, "parts": parts[name]}
        for name, group in unfinished.items()
    ]


def scored(run: Run, groups: list[Group]) -> list[Group]:
    """An environment may reward success alone. Left unscored, failures would not count at all."""
    samples = [trajectory for group in groups for trajectory in group.trajectories]
    if run.inputs.grader or not is_users_own(run.config.rollout.env):
        return groups
    if not run.config.objective.distill_weight or any(t.grade.score is not None for t in samples):
        for trajectory in samples:
            if trajectory.grade == Grade():
                trajectory.grade = Grade(0.0, correct=False)
    return groups
