"""The groups that are being sampled, over all ranks. Every rank holds the same list of them."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count as counting
from typing import NamedTuple, cast

from glassloop.clock import Clock
from glassloop.rollout.engines.base import Generator, Sampling
from glassloop.rollout.engines.lockstep import LockstepEngine
from glassloop.rollout.episode import EpisodeContext
from glassloop.rollout.replay_log import ReplayLog
from glassloop.rollout.sampler import Sampler
from glassloop.rollout.tokenizer import Prompt
from glassloop.trainer.setup import Run
from glassloop.trainer.teachers.base import Teacher
from glassloop.trajectory import Group

ROUNDS = 4  # of the engine, between the ranks' exchanges of which groups have ended
NEWS_S = 5.0  # between them where no rank needs that news, but one may have to stop


class Paused(NamedTuple):
    """A group between two steps. Only its own rank has its transcript."""

    rank: int
    first_version: int
    transcript: ReplayLog | None


@dataclass
class _Open:
    prompt: Prompt
    rank: int
    first_version: int  # of the weights
    ended: bool = False


class GroupScheduler:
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
        self._rules = EpisodeContext(
            run.config, inputs.chat, inputs.envs, sampling, inputs.max_len, 0
        )
        self._sampler = Sampler(
            writer or run.engine, self._rules, None if writer else inputs.grader
        )
        self._signals, shared = run.signals, not writer and isinstance(run.engine, LockstepEngine)
        self._led = cast(LockstepEngine, run.engine).led if shared else nullcontext
        # Those that play episodes, and so run tools and rewards.
        self._ranks = range(
            0, run.cluster.size, 1 if writer else run.config.rollout.tensor_parallel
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
            self._exchange(self._pause)
        mine = [self._mine.pop(group_id) for group_id in chosen if group_id in self._mine]
        with clock("reward"):
            for group in mine:
                self._sampler.collect_grades(group)
        # Slurm signals the rewards' processes too, so these grades may be no true ones.
        cluster.gather_or_raise(self._signals.check)
        if self._teacher and self._teacher.works_ahead:
            with clock("teacher"):
                cluster.gather_or_raise(lambda: [self._opinions.pop(g.group_id)() for g in mine])
        shares = cluster.gather({group.group_id: group.trajectories for group in mine})
        sampled = {group_id: found for share in shares for group_id, found in share.items()}
        prompts = {group_id: self.open.pop(group_id).prompt for group_id in chosen}
        return [Group(key, p.problem, p.ids, sampled[key]) for key, p in prompts.items()]

    def paused(self) -> dict[str, Paused]:
        own = {name: transcript.copy() for name, transcript in self._sampler.transcripts.items()}
        return {
            name: Paused(g.rank, g.first_version, own.get(name)) for name, g in self.open.items()
        }

    def restore(self, groups: Mapping[str, tuple[Prompt, Paused]]) -> None:
        def start() -> None:
            for name, (prompt, (rank, version, transcript)) in groups.items():
                leader = rank - rank % self._ranks.step
                self._open(name, _Open(prompt, leader, version), transcript)

        self._cluster.gather_or_raise(start)
        self._exchange(self._pause)

    def close(self) -> None:
        self._sampler.close()

    def _start(self, new: Mapping[str, Prompt], version: int) -> None:
        busy = Counter(group.rank for group in self.open.values() if not group.ended)
        for group_id, prompt in new.items():
            rank = min(self._ranks, key=busy.__getitem__)
            busy[rank] += 1
            self._open(group_id, _Open(prompt, rank, version))

    def _open(self, name: str, group: _Open, so_far: ReplayLog | None = None) -> None:
        self.open[name] = group
        if group.rank == self._cluster.rank:
            self._mine[name] = self._sampler.start(name, group.prompt, self._size, so_far)

    def _sample_until(self, count: int, last_chance: int) -> list[str]:
        """The oldest `count` that have ended, among them all begun at `last_chance` or before."""
        due = [group for group in self.open.values() if group.first_version <= last_chance]
        while True:
            ended = [group_id for group_id, group in self.open.items() if group.ended]
            if len(ended) >= count and all(group.ended for group in due):
                return ended[:count]
            self._exchange(lambda: self._work(to_the_end=len(self.open) == count))

    def _exchange(self, work: Callable[[], list[str]]) -> None:
        """Each rank does its work, and all learn which groups that has ended."""

        def led() -> list[str]:
            with self._led():
                return work()

        for share in self._cluster.gather_or_raise(led):
            for group_id in share:
                self.open[group_id].ended = True

    def _work(self, to_the_end: bool) -> list[str]:
        """With groups to spare, it counts rounds and not seconds, so that a seed repeats."""
        ended: list[str] = []
        rounds, deadline = ROUNDS if len(self._ranks) > 1 else 1, time.monotonic() + NEWS_S
        for done in counting(1):
            self._signals.check()
            ended += self._note(self._sampler.work())
            if not self._sampler.busy:
                break
            if time.monotonic() > deadline if to_the_end else done == rounds:
                break
        return ended

    def _pause(self) -> list[str]:
        return self._note(self._sampler.pause())

    def _note(self, ended: list[Group]) -> list[str]:
        if self._teacher and self._teacher.works_ahead:
            self._opinions |= {group.group_id: self._teacher.look_ahead(group) for group in ended}
        return [group.group_id for group in ended]
