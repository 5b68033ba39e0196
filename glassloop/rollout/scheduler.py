"""Spreads groups over the ranks, and collects them as they end. All ranks make the same calls."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count as counting
from typing import Any, Protocol

from glassloop import signals
from glassloop.clock import Clock
from glassloop.configs.schema import Config
from glassloop.distributed import join_cluster
from glassloop.rollout.engines.base import Generator
from glassloop.rollout.engines.lockstep import LockstepEngine
from glassloop.rollout.envs.loading import is_users_own
from glassloop.rollout.episode import EpisodeContext
from glassloop.rollout.replay_log import ReplayLog
from glassloop.rollout.sampler import Sampler
from glassloop.rollout.task import Task
from glassloop.trajectory import Grade, Group, Problem

ROUNDS = 4  # With spare groups, the ranks say which groups have ended after so many engine rounds.
MEET_S = 5.0  # Without, they still meet this often, so that one rank's error can stop them all.


class SamplingTeacher(Protocol):
    """What sampling needs of a teacher. `trainer/teachers/base.py` describes both methods."""

    def prefetch(self, group: Group) -> None: ...

    def engines(self, problems: Mapping[str, Problem]) -> Iterator[tuple[Generator, list[str]]]: ...


@dataclass
class OpenGroup:
    """A group that has been started, but not yet collected."""

    row: int  # of the data
    rank: int  # the one that plays its episodes
    first_version: int  # of the weights, when it was started
    ended: bool = False
    replay_log: ReplayLog | None = None  # set only in a snapshot, and only on the group's own rank


@contextmanager
def in_engine() -> Iterator[None]:
    """Mark any error as the engine's, since other settings help when that runs out of memory."""
    try:
        yield
    except Exception as error:
        vars(error)["in_engine"] = True
        raise


class GroupScheduler:
    """With `student=False` the engine is a teacher's, and its episodes are not graded."""

    def __init__(
        self,
        config: Config,
        task: Task,
        engine: Generator,
        teacher: SamplingTeacher | None = None,
        validation: bool = False,
        student: bool = True,
    ) -> None:
        self.open: dict[str, OpenGroup] = {}  # by group id, oldest first
        self._config, self._cluster, self._teacher = config, join_cluster(), teacher
        self._prompts = task.eval if validation else task.train
        self._size = (config.eval if validation else config.rollout).samples_per_prompt
        sampling = (task.validation_sampling if validation else task.training_sampling)(config)
        self._context = EpisodeContext(config, task.chat, task.envs, sampling, task.max_len, 0)
        grader = task.grader if student else None
        may_stay_open = student and not validation and config.rollout.spare_groups > 0
        self._sampler = Sampler(engine, self._context, grader, keep_logs=may_stay_open)
        self._env_rewards = student and not task.grader and is_users_own(config.rollout)
        self._lead = engine.led if isinstance(engine, LockstepEngine) else nullcontext
        # Of the ranks that share an engine, the first plays the episodes and runs the rewards.
        self._ranks = range(0, self._cluster.size, config.rollout.tensor_parallel if student else 1)
        self._mine: dict[str, Group] = {}

    def collect(
        self, new: Mapping[str, int], count: int, version: int, clock: Clock
    ) -> list[Group]:
        """Start a group for each new row, and return `count` whole groups. Any others pause.

        `new` maps group ids to rows of the data, and `version` is that of the engine's weights.
        """
        cluster, self._context.policy_version = self._cluster, version
        with clock("gen"), in_engine():
            cluster.gather_or_raise(lambda: self._start(new, version))
            chosen = self._sample_until(count, version - self._config.rollout.max_staleness)
            self._exchange(self._pause)
        mine = [self._mine.pop(group_id) for group_id in chosen if group_id in self._mine]
        with clock("reward"):
            cluster.gather_or_raise(lambda: self._collect_grades(mine))
        shares = cluster.gather({group.group_id: group.trajectories for group in mine})
        sampled = {group_id: found for share in shares for group_id, found in share.items()}
        groups = []
        for key in chosen:
            prompt = self._prompts[row := self.open.pop(key).row]
            groups.append(Group(key, prompt.problem, prompt.ids, sampled[key], index=row))
        if self._env_rewards:
            self._score_unscored(groups)
        return groups

    def snapshot(self) -> dict[str, OpenGroup]:
        """The open groups as they are now, for a checkpoint that may be written later."""
        logs = {key: log.copy() for key, log in self._sampler.replay_logs.items()}
        return {key: replace(group, replay_log=logs.get(key)) for key, group in self.open.items()}

    def as_json(self, snapshot: Mapping[str, OpenGroup]) -> list[dict[str, Any]]:
        own = {key: g.replay_log.as_json() for key, g in snapshot.items() if g.replay_log}
        parts = {key: found for share in self._cluster.gather(own) for key, found in share.items()}
        return [
            {"id": key, "rank": group.rank, "version": group.first_version, "parts": parts[key]}
            for key, group in snapshot.items()
        ]

    def restore(self, stored: Sequence[dict[str, Any]], rows: Sequence[int]) -> None:
        """Open again the groups that `as_json` stored."""

        def start() -> None:
            for group, row in zip(stored, rows, strict=True):
                # The run may now have fewer ranks, or more of them to an engine.
                leader = self._ranks[group["rank"] // self._ranks.step % len(self._ranks)]
                so_far = ReplayLog.from_json(group["parts"])
                self._open(group["id"], OpenGroup(row, leader, group["version"]), so_far)

        self._cluster.gather_or_raise(start)
        self._exchange(self._pause)

    def close(self) -> None:
        self._sampler.close()

    def _start(self, new: Mapping[str, int], version: int) -> None:
        busy = Counter(group.rank for group in self.open.values() if not group.ended)
        for group_id, row in new.items():
            rank = min(self._ranks, key=busy.__getitem__)
            busy[rank] += 1
            self._open(group_id, OpenGroup(row, rank, version))

    def _open(self, key: str, group: OpenGroup, so_far: ReplayLog | None = None) -> None:
        self.open[key] = group
        if group.rank == self._cluster.rank:
            self._mine[key] = self._sampler.start(key, self._prompts[group.row], self._size, so_far)

    def _sample_until(self, count: int, too_old: int) -> list[str]:
        """Sample until `count` groups have ended, and with them all begun by version `too_old`."""
        due = [group for group in self.open.values() if group.first_version <= too_old]
        while True:
            ended = [group_id for group_id, group in self.open.items() if group.ended]
            if len(ended) >= count and all(group.ended for group in due):
                return ended[:count]
            self._exchange(lambda: self._work(to_the_end=len(self.open) == count))

    def _exchange(self, work: Callable[[], list[str]]) -> None:
        """Each rank does its work, and then all ranks learn which groups have ended."""

        def lead() -> list[str]:
            with self._lead():
                return work()

        for share in self._cluster.gather_or_raise(lead):
            for group_id in share:
                self.open[group_id].ended = True

    def _work(self, to_the_end: bool) -> list[str]:
        """With spare groups it counts rounds, so that a seed repeats its run on any ranks."""
        ended: list[str] = []
        # One of transformers' rounds lasts until half of its batch has ended.
        rounds = 1 if self._config.rollout.engine == "transformers" else ROUNDS
        deadline = time.monotonic() + MEET_S
        for done in counting(1):
            signals.check()
            ended += self._prefetch(self._sampler.work())
            if not self._sampler.busy:
                break
            if time.monotonic() > deadline if to_the_end else done == rounds:
                break
        return ended

    def _collect_grades(self, groups: list[Group]) -> None:
        for group in groups:
            self._sampler.collect_grades(group)
        signals.check()  # Slurm's signal also kills the reward workers, which spoils their grades.

    def _pause(self) -> list[str]:
        return self._prefetch(self._sampler.pause())

    def _prefetch(self, ended: list[Group]) -> list[str]:
        if self._teacher:
            for group in ended:
                self._teacher.prefetch(group)
        return [group.group_id for group in ended]

    def _score_unscored(self, groups: list[Group]) -> None:
        """An environment may score only its successes, so its other episodes get a score of 0."""
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        any_scored = any(trajectory.grade.score is not None for trajectory in trajectories)
        if any_scored or not self._config.objective.distill_weight:
            for trajectory in trajectories:
                if trajectory.grade == Grade():
                    trajectory.grade = Grade(0.0, correct=False)
