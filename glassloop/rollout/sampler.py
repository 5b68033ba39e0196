"""Groups in, graded episodes out, on one rank. Each episode advances as soon as it can."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

from glassloop.rollout.engines.base import Completion, Engine, Generator, Request
from glassloop.rollout.envs.calls import Calls
from glassloop.rollout.episode import Episode, EpisodeContext
from glassloop.rollout.replay_log import Part, ReplayLog
from glassloop.rollout.rewards.grader import Grader
from glassloop.rollout.tokenizer import Prompt
from glassloop.trajectory import Grade, Group, Trajectory


class Sampler:
    """Grading starts as each episode ends; `collect_grades` waits for the rest of a group's."""

    def __init__(self, engine: Generator, rules: EpisodeContext, grader: Grader | None) -> None:
        self._engine, self._rules, self._grader = engine, rules, grader
        self._calls = Calls(rules.envs.timeout_s if rules.envs else None)
        self._playing: dict[str, tuple[Episode, Any]] = {}
        self._sizes: dict[str, int] = {}  # of the unfinished groups
        self._finished: list[Group] = []
        self._waiting: list[tuple[str, Request]] = []  # each with its episode
        self._generating: dict[str, tuple[str, Request, float]] = {}  # with episode and start
        self.transcripts: dict[str, ReplayLog] = {}  # of the groups, until they are collected
        self._grading: dict[str, list[tuple[Trajectory, Future[Grade]]]] = {}

    def sample(self, prompts: Mapping[str, Prompt], size: int) -> list[Group]:
        """A whole, graded group for each prompt, under the group id that is its key."""
        with closing(self):
            groups = [self.start(group_id, prompt, size) for group_id, prompt in prompts.items()]
            while self._playing:
                self.work()
        for group in groups:
            self.collect_grades(group)
        return groups

    @property
    def busy(self) -> bool:
        return bool(self._playing)

    def start(
        self, group_id: str, prompt: Prompt, size: int, so_far: ReplayLog | None = None
    ) -> Group:
        group = Group(group_id, prompt.problem, prompt.ids, [])
        self.transcripts[group_id] = so_far or ReplayLog()
        self._sizes[group_id], self._grading[group_id] = size, []
        for episode in (Episode(self._rules, group, repetition) for repetition in range(size)):
            self._playing[episode.name] = episode, episode.play()
            self._advance(episode.name, None)
        return group

    def work(self) -> list[Group]:
        """One round of the engine. Returns the groups that have ended."""
        idle = not (self._generating or self._waiting)
        for name, outcome in self._calls.poll(wait_s=0.02 if idle else 0):
            self._advance(name, outcome)
        for name, request in self._waiting:
            self._generating[request.id] = name, request, time.perf_counter()
            self._engine.submit(request)
        self._waiting.clear()
        self._deliver(self._engine.poll() if self._generating else [])
        finished, self._finished = self._finished, []
        return finished

    def pause(self) -> list[Group]:
        """Leave the engine idle. Episodes keep their tokens, and the next `work` goes on."""
        if self._generating:
            self._deliver(cast(Engine, self._engine).abort(list(self._generating)))
        # In the order of their starts, as after a resume: a batch's order decides its rounding.
        places = {name: place for place, name in enumerate(self._playing)}
        self._waiting.sort(key=lambda waiting: places[waiting[0]])
        finished, self._finished = self._finished, []
        return finished

    def collect_grades(self, group: Group) -> None:
        del self.transcripts[group.group_id]
        for trajectory, grade in self._grading.pop(group.group_id):
            trajectory.grade = grade.result()

    def close(self) -> None:
        """When interrupted, environments may hold containers or connections."""
        self._calls.end_all({name: pair[0].close for name, pair in self._playing.items()})

    def _deliver(self, completions: list[Completion]) -> None:
        for completion in completions:
            name, request, started = self._generating.pop(completion.id)
            completion = replace(completion, version=self._rules.policy_version)
            self._advance(name, Part(request, completion, time.perf_counter() - started))

    def _advance(self, name: str, result: Any) -> None:
        episode, play = self._playing[name]
        transcript = self.transcripts[episode.group.group_id]
        while True:
            if isinstance(result, Part):
                transcript.add(result)
                episode.seconds += result.seconds
                result = result.completion
            try:
                wanted = play.send(result)
            except StopIteration:
                return self._finish(episode)
            if not isinstance(wanted, Request):
                return self._calls.start(name, wanted)
            if (result := transcript.replay(wanted)) is None:
                return self._waiting.append((name, wanted))

    def _finish(self, episode: Episode) -> None:
        del self._playing[episode.name]
        self._calls.end(episode.name, episode.close)
        group, trajectory = episode.group, episode.trajectory()
        group.trajectories.append(trajectory)
        if self._grader and episode.verdict is None and trajectory.num_turns:
            grade = self._grader.submit(group.problem, trajectory.last_turn)
            self._grading[group.group_id].append((trajectory, grade))
        if len(group.trajectories) == self._sizes[group.group_id]:
            del self._sizes[group.group_id]
            group.trajectories.sort(key=lambda trajectory: trajectory.repetition_id)
            self._finished.append(group)
