"""The groups that are being sampled, over all ranks. Every rank holds the same list of them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from glassloop.rollout.codec import Prompt
from glassloop.rollout.engine import Generator, Sampling
from glassloop.rollout.episode import Rules
from glassloop.rollout.sampler import Sampler
from glassloop.trainer.clock import Clock
from glassloop.trainer.run import Run
from glassloop.trainer.teachers.base import Teacher
from glassloop.trajectory import Group

ROUNDS = 4  # of the engine, between the ranks' exchanges of which groups have ended


@dataclass
class _Open:
    prompt: Prompt
    rank: int
    first_version: int  # of the weights
    ended: bool = False


class Pool:
    """Groups of the student's episodes; or of another `writer`'s, which are not graded."""

    def __init__(
        self,
        run: Run,
        sampling: Sampling,
        group_size: int,
        teacher: Teacher | None = None,
        writer: Generator | None = None,
    ) -> None:
        inputs = run.inputs
        self.open: dict[str, _Open] = {}  # by group id, oldest first
        self._cluster, self._size, self._teacher = run.cluster, group_size, teacher
        self._max_staleness = run.config.rollout.max_staleness
        self._rules = Rules(run.config, inputs.codec, inputs.envs, sampling, inputs.max_len, 0)
        self._sampler = Sampler(
            writer or run.engine, self._rules, None if writer else inputs.grader
        )
        self._mine: dict[str, Group] = {}
        self._opinions: dict[str, Callable[[], None]] = {}

    def take(
        self, new: Mapping[str, Prompt], count: int, version: int, clock: Clock
    ) -> list[Group]:
        """Start the new groups, and return `count` whole ones to every rank. The others pause.

        `version` is that of the engine's weights.
        """
        cluster, self._rules.policy_version = self._cluster, version
        with clock("gen"):
            cluster.gather_or_raise(lambda: self._start(new, version))
            chosen = self._sample_until(count, version - self._max_staleness)
            cluster.gather_or_raise(self._sampler.pause)
        mine = [self._mine.pop(group_id) for group_id in chosen if group_id in self._mine]
        with clock("reward"):
            for group in mine:
                self._sampler.collect_grades(group)
        if self._teacher and self._teacher.works_ahead:
            with clock("teacher"):
                cluster.gather_or_raise(lambda: [self._opinions.pop(g.group_id)() for g in mine])
        shares = cluster.gather({group.group_id: group.trajectories for group in mine})
        sampled = {group_id: found for share in shares for group_id, found in share.items()}
        prompts = {group_id: self.open.pop(group_id).prompt for group_id in chosen}
        return [Group(key, p.problem, p.ids, sampled[key]) for key, p in prompts.items()]

    def close(self) -> None:
        self._sampler.close()

    def _start(self, new: Mapping[str, Prompt], version: int) -> None:
        busy = Counter(group.rank for group in self.open.values() if not group.ended)
        for group_id, prompt in new.items():
            rank = min(range(self._cluster.size), key=busy.__getitem__)
            busy[rank] += 1
            self.open[group_id] = _Open(prompt, rank, version)
            if rank == self._cluster.rank:
                self._mine[group_id] = self._sampler.start(group_id, prompt, self._size)

    def _sample_until(self, count: int, last_chance: int) -> list[str]:
        """The oldest `count` that have ended, among them all begun at `last_chance` or before."""
        due = [group for group in self.open.values() if group.first_version <= last_chance]
        while True:
            ended = [group_id for group_id, group in self.open.items() if group.ended]
            if len(ended) >= count and all(group.ended for group in due):
                return ended[:count]
            for share in self._cluster.gather_or_raise(lambda: self._work(len(self.open) == count)):
                for group_id in share:
                    self.open[group_id].ended = True

    def _work(self, to_the_end: bool) -> list[str]:
        """With nothing to spare, no rank needs news of the others before it is done."""
        ended: list[str] = []
        rounds = None if to_the_end else ROUNDS if self._cluster.size > 1 else 1
        while groups := self._sampler.work(rounds):
            ended += [group.group_id for group in groups]
            if self._teacher and self._teacher.works_ahead:
                self._opinions |= {g.group_id: self._teacher.look_ahead(g) for g in groups}
            if not to_the_end:
                break
        return ended
